from gpuenc.io.text import csv_text, printable


def test_terminal_codes_are_spelled_out_and_other_text_is_kept():
    assert printable("\x1b[31m\r\n\u202e\udcff") == r"\x1b[31m\r\n\u202e\udcff"
    assert printable("猫 é\u202f[b]<b>\\") == "猫 é\u202f[b]<b>\\"


def test_formulas_stay_text_and_numbers_stay_numbers():
    row = ["=1+1", "@x", "-1+1", " =1", "a,b", -1, -0.5, -1e-7]
    assert csv_text([row]) == "'=1+1,'@x,'-1+1,' =1,\"a,b\",-1,-0.5,-1e-07\n"
