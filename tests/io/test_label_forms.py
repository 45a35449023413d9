import pytest

from gpuenc.io.datasets import read_dataset
from tests.io.test_datasets import touch
from tests.io.test_tars import write_tar

pytestmark = pytest.mark.filterwarnings("error")

SEVERAL = [("cat",), ("cat", "dog"), ("dog",)]


@pytest.fixture
def read(tmp_path):
    def labels(text, form=None):
        touch(tmp_path, "a.png")
        (tmp_path / "list.csv").write_text(text)
        return read_dataset(tmp_path / "list.csv", multi_label=form).labels

    return labels


def cells(*labels):
    return "path,label\n" + "".join(
        f'{name}.png,"{label}"\n' for name, label in zip("abcdef", labels, strict=False)
    )


@pytest.mark.parametrize(
    ("text", "form"),
    [
        (cells("cat", "dog;cat", "dog"), None),
        (cells("cat;", "cat | dog | cat", "dog"), None),
        (cells("cat", "cat, dog", "dog"), None),
        (cells("['cat']", "['cat', 'dog']", "('dog',)"), None),
        (cells('[""cat""]', '[""cat"",""dog""]', '[""dog""]'), None),
        (cells("['cat']", "['cat' 'dog']", "['dog']"), None),
        (cells("cat", "cat  dog", "dog"), "space"),
        ("path;Tags\na.png;cat\nb.png;cat,dog\nc.png;dog", None),
        ("path,Label 1,Label 2\na.png,cat\nb.png,dog,cat\nc.png,,dog", None),
        ("path,label\nb.png,cat\na.png,cat\nb.png,dog\nc.png,dog\nb.png,dog", "rows"),
        (cells("cat", "['cat', 'dog']", "dog"), None),
        (",path,cat,dog,split\n0,a.png,1,0,train\n1,b.png,1.0,TRUE,test\n2,c.png,,x,train", "columns"),
        ("path,cat,dog\na.png,1,-1\nb.png,1,1\nc.png,-1,1", "columns"),
    ],
)
def test_several_labels_as_people_write_them(read, text, form):
    assert read(text, form) == SEVERAL


@pytest.mark.parametrize(
    "labels",
    [
        ["living room", "dining room", "street"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["Paris, France", "Lyon, France", ""],
        ["[red]", "(other)", "AC/DC"],
        ["[18-25]", "[26-35]"],
        ["[1]", "[]", "other"],
        ["('Bob')", "Ann"],
    ],
)
def test_single_labels_stay_whole(read, labels):
    assert read(cells(*labels)) == labels


@pytest.mark.parametrize(
    ("labels", "form"),
    [
        (["n01|tench", "n02|hen"], "semicolon"),
        (["sea", "lion", "sea lion"], "space"),
        (["a,b", "a,c", "b,c", "a"], "comma"),
        (["0,0", "1,0"], "comma"),
        (["bass", "sea bass", "bass, sea bass", "tench, Tinca", "hen, Gallus", "jay, Garrulus"], "comma"),
        (["n1|crane", "n2|crane", "n3|hen", "n4|jay", "n5|owl"], "semicolon"),
    ],
)
def test_labels_that_may_be_several_get_a_warning_that_names_the_option(read, labels, form):
    with pytest.warns(UserWarning, match=f"--multi-label {form}"):
        assert read(cells(*labels)) == labels
    assert read(cells(*labels), "no") == labels
    assert max(map(len, read(cells(*labels), form))) == 2


def test_separators_can_be_kept_and_labels_can_be_absent(read):
    assert read(cells("a;b", "b|c"), "no") == ["a;b", "b|c"]
    assert read(cells("[1, 10]", "[]", "")) == [("1", "10"), (), ()]


def test_a_taxonomy_is_not_split_in_silence(read):
    with pytest.warns(UserWarning, match="'bird;hen' are read as several classes.*--multi-label no"):
        assert read(cells("bird;hen", "bird;jay")) == [("bird", "hen"), ("bird", "jay")]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (cells("[0, 1]", "[1, 0]", ""), ["1", "0", ""]),
        (cells("[0. 1. 0.]", "[1. 1. 0.]"), [("1",), ("0", "1")]),
        (cells("0;0;1.00", "0;0;0"), [("2",), ()]),
        ("path,note,label1,label2\na.png,z,1,0\nb.png,z,1,1", [("label1",), ("label1", "label2")]),
        ("path,label1,label2\na.png,1,0\nb.png,0,1\nc.png,,", ["label1", "label2", ""]),
        ("path,label1,label2\na.png,1,0\nb.png,0,0", [("label1",), ()]),
    ],
)
def test_zeros_and_ones_mark_classes_and_are_not_their_names(read, text, labels):
    assert read(text) == labels


def test_a_label_column_goes_before_all_others(read):
    assert read("path,tags,label1,a,b,label\na.png,x;y,x,1,1,cat\nb.png,x,y,0,1,dog") == ["cat", "dog"]
    assert read("path,blurred\na.png,1\nb.png,0") == ["", ""]


def test_columns_are_classes_only_if_all_hold_marks_or_it_is_asked(read):
    assert read("path,cat,dog\na.png,1,0\nb.png,0,1\nc.png,,") == ["cat", "dog", ""]
    for last, label in (("1,1", ("cat", "dog")), ("0,0", ())):
        with pytest.warns(UserWarning, match="the columns cat, dog are read as classes.*--multi-label no"):
            assert read(f"path,cat,dog\na.png,1,0\nb.png,0,1\nc.png,{last}") == [("cat",), ("dog",), label]
    text = "path,cat,dog,width\na.png,1,0,1\nb.png,1,1,640\nc.png,0,1,0"
    with pytest.warns(UserWarning, match=r"width \('640'\); so no labels are read"):
        assert read(text) == [""] * 3
    with pytest.warns(UserWarning, match="they are not classes"):
        assert read(text, "columns") == SEVERAL
    with pytest.raises(ValueError, match="two or more columns"):
        read(cells("cat", "dog"), "columns")


def test_a_repeated_path_needs_the_option_and_one_split(read):
    with pytest.raises(ValueError, match=r"line 3 .* --multi-label rows"):
        read("path,label\na.png,cat\na.png,dog")
    with pytest.raises(ValueError, match=r"line 3 lists a\.png for the split 'test', and before for 'train'"):
        read("path,label,split\na.png,cat,train\na.png,dog,test", "rows")


def test_folders_are_a_split_only_with_classes_within(tmp_path):
    touch(
        tmp_path, "split/Train/cat/1.png", "split/Train/dog/1.png", "split/val/cat/1.png", "split/test/1.png"
    )
    data = read_dataset(tmp_path / "split")
    assert (data.labels, data.splits) == (["cat", "dog", "", "cat"], ["Train", "Train", "test", "val"])
    touch(tmp_path, "vehicles/train/old/1.png", "vehicles/bus/1.png", "flat/train/1.png", "flat/test/1.png")
    touch(tmp_path, "flat/train/old/1.png")
    for name, labels in (("vehicles", ["bus", "train"]), ("flat", ["test", "train", "train"])):
        data = read_dataset(tmp_path / name)
        assert (data.labels, data.splits) == (labels, None)


def test_tars_in_split_folders_keep_the_labels_of_their_cls_files(tmp_path):
    for part, label in (("train", b"cat"), ("test", b"dog")):
        (tmp_path / part).mkdir()
        write_tar(tmp_path / part / "0.tar", [("1.png", b"x"), ("1.cls", label)])
    data = read_dataset(tmp_path)
    assert (data.labels, data.splits) == (["dog", "cat"], ["test", "train"])
