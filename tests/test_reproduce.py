import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import gpuenc as ge
from benchmarks.reproduce import measure
from benchmarks.reproduce.__main__ import main
from benchmarks.reproduce.condense import coordinates, normalized_gram
from benchmarks.reproduce.corpus import Corpus
from benchmarks.reproduce.encode import Described
from benchmarks.reproduce.plan import Encoding, Method, Normalization, Protocol, Source, Table
from benchmarks.reproduce.store import key_of
from benchmarks.reproduce.tables import TABLES
from benchmarks.validate import leave_one_out, training_images
from gpuenc.jobs.classes import random_split
from tests.fixtures.pictures import stripes, write_classes

SOURCE = Source(ge.DenseSIFT(step=4, bin_sizes=[4]), pca=8)
PYRAMID = [(1, 1), (2, 1)]
PLAIN = Encoding(
    SOURCE, ge.KDNFisherVector(1, candidates=1, keep=1), ge.FisherVector(1, pyramid=PYRAMID, improved=False)
)
WORDS = Encoding(SOURCE, ge.BagOfWords(6), ge.BagOfWords(6, levels=1))
PICTURES = Table(
    "pictures",
    [Protocol("Stripes", "stripes", 3)],
    [
        Method("Whole", PLAIN, ge.LinearSVC(C=10), Normalization(1), published="12.3"),
        Method("Regions", PLAIN, ge.LinearSVC(C=10), Normalization(3)),
        Method("Words", WORDS, ge.KernelSVC(C=10)),
        Method("Pairs", WORDS, ge.DictionaryPairClassifier(2), reduce=100),
    ],
)
POINTS = Table("points", [Protocol("Blobs", "blobs.npz", 8)], [Method("SVM", None, ge.LinearSVC())], True)


@pytest.fixture
def data(tmp_path):
    write_classes(tmp_path / "stripes", count=5)
    labels = np.repeat([0, 1, 2], [20, 30, 40])
    features = np.eye(5)[labels] + np.random.default_rng(0).normal(size=(90, 5))
    np.savez(tmp_path / "blobs.npz", features=features, labels=labels)
    return tmp_path


@pytest.fixture
def run(data, capsys):
    """Gives the cells of each row that was printed, and the names of what was measured."""

    def run(*arguments, tables=(PICTURES, POINTS)):
        main([f"--data={data}", f"--store={data / 'store'}", "--splits=2", *arguments], tables)
        out, err = capsys.readouterr()
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines() if "|" in line]
        return {row[0]: row[1:] for row in rows}, re.findall(r"^\w+: (\w+): \w+, split (\d)", err, re.M)

    return run


def test_a_score_is_that_of_the_splits_that_evaluate_draws(run, data):
    with np.load(data / "blobs.npz") as file:
        X, y = file["features"], file["labels"]
    everything, scores = replace(Corpus(data / "blobs.npz").data, items=list(X)), []
    for seed in range(2):
        train, test = random_split(everything, 8, seed)
        predicted = ge.LinearSVC().fit(np.array(train.items), train.labels).predict(np.array(test.items))
        scores.append(100 * balanced_accuracy_score(test.labels, predicted))
    assert len(everything) == len(y)
    assert run("points")[0]["SVM"][0] == f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}"


def test_a_stopped_run_goes_on_without_encoding_again(run, monkeypatch):
    encodings, encode = [], Described.encode
    monkeypatch.setattr(Described, "encode", lambda *given: encodings.append(given[1]) or encode(*given))
    with monkeypatch.context() as patch:
        patch.setattr(ge.KernelSVC, "fit", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            run("pictures")
    rows, _ = run("pictures", "--stored-only")
    assert (rows["Whole"][:2], rows["Words"][0]) == (["100.0 ± 0.0", "12.3"], "not measured")
    assert encodings == [PLAIN, WORDS]

    rows, measured = run("whole|words", "--splits=3")
    assert measured == [("Whole", "3"), ("Words", "1"), ("Words", "2"), ("Words", "3")]
    assert (rows["Words"][0], rows["Regions"][0]) == ("100.0 ± 0.0", "100.0 ± 0.0 (2 of 3 splits)")
    assert encodings == [PLAIN, WORDS]


def test_other_settings_or_pictures_are_measured_afresh(run, data):
    assert len(run("--splits=1")[1]) == 5
    assert run("--splits=1")[1] == []
    whole, regions, words, pairs = PICTURES.methods
    changed = [
        replace(whole, classifier=ge.LinearSVC(C=3)),
        regions,
        replace(words, encoding=replace(WORDS, source=replace(SOURCE, pca=7))),
        replace(pairs, reduce=5),
    ]
    _, measured = run("--splits=1", tables=[replace(PICTURES, methods=changed)])
    assert [row for row, _ in measured] == ["Whole", "Words", "Pairs"]
    Image.fromarray(stripes(0, 9)).save(data / "stripes" / "across" / "0.png")
    assert len(run("--splits=1")[1]) == 4


def test_only_the_chosen_tables_of_a_page_are_rewritten(run, data):
    page, other = data / "page.md", "<!-- reproduce:pictures -->\nold\n<!-- /reproduce:pictures -->\n"
    page.write_text(f"{other}<!-- reproduce:points -->\nstale\n<!-- /reproduce:points -->\nend\n")
    rows, _ = run("points", f"--write={page}")
    text = page.read_text(encoding="utf-8")
    assert text.startswith(other)
    assert (rows["SVM"][0] in text, "stale" in text, text.endswith("end\n")) == (True, False, True)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("nothing", "matches no cell"),
        ("(", "no regular expression"),
        ("--data=.", "none of blobs.npz, stripes"),
    ],
)
def test_a_mistake_is_named(run, capsys, argument, message):
    with pytest.raises(SystemExit):
        run(argument)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("normalization", "settings"),
    [
        (Normalization(1, 1, False), {"improved": False}),
        (Normalization(1, 1), {"power": 1}),
        (Normalization(1), {}),
        (Normalization(3), {"pyramid": PYRAMID}),
    ],
)
def test_one_plain_encoding_stands_for_the_improved_ones(normalization, settings):
    items, train = [stripes(angle, 0) for angle in (0, 20, 45, 45, 70, 90)], [0, 2, 5]
    sets = SOURCE.features.transform(items)
    plain = ge.FisherVector(2, pyramid=PYRAMID, improved=False, random_state=0).fit(sets)
    expected = ge.FisherVector.from_mixture(plain.mixture_, **settings).transform(sets).double().numpy()
    expected /= np.sqrt(np.median(np.square(expected[train]).sum(axis=1)))
    short = coordinates(normalized_gram(plain.transform(sets).numpy(), 3, normalization, train)[0])
    np.testing.assert_allclose(short @ short.T, expected @ expected.T, atol=1e-4, rtol=1e-4)


def test_a_codebook_sees_no_test_picture(data):
    items = Corpus(data / "stripes").data.items
    train, others = [0, 1, 5, 6, 10], [2, 3, 4, 7, 8, 9, 11, 12, 13, 14]
    swapped = [item if place in train else items[0] for place, item in enumerate(items)]
    first, second = (Described(SOURCE, some, train, others).encode(WORDS)[0] for some in (items, swapped))
    np.testing.assert_array_equal(first[train], second[train])
    np.testing.assert_array_equal(second[others], np.tile(first[0], (len(others), 1)))


def test_the_papers_tables_have_valid_distinct_rows_and_a_place_in_the_docs():
    page = (Path(measure.__file__).parents[2] / "docs" / "papers.md").read_text(encoding="utf-8")
    for table in TABLES:
        assert f"<!-- reproduce:{table.name} -->" in page
        assert len({key_of(replace(row, title="", published="")) for row in table.methods}) == len(
            table.methods
        )
        for row in table.methods:
            parts = []
            if row.encoding:
                parts = [row.encoding.source.features, row.encoding.codebook, row.encoding.encoder]
            for part in (*parts, row.classifier):
                clone(part).check_parameters()


def test_settings_are_validated_on_the_first_splits_training_images(data):
    corpus = Corpus(data / "stripes")
    trained = {corpus.data.ids[place] for place in corpus.split(3, 0)[0]}
    assert set(training_images(str(data / "stripes"), 3, None).ids) == trained
    fewer = training_images(str(data / "stripes"), 3, 2)
    assert set(fewer.ids) < trained
    assert set(fewer.class_sizes().values()) == {2}
    with pytest.raises(ValueError, match="leaves no image to test"):
        training_images(str(data / "stripes"), 5, None)


def test_leave_one_out_matches_refitting(rng):
    labels = np.repeat(list("abc"), [6, 10, 14])
    x = rng.normal(size=(30, 8)) + (labels[:, None] == np.array(list("abcaabbc")))
    ridge = RidgeClassifier(alpha=1 / 20, fit_intercept=False)
    predicted = cross_val_predict(ridge, np.column_stack([x, np.ones(30)]), labels, cv=LeaveOneOut())
    assert leave_one_out(x @ x.T, labels, 10) == pytest.approx(balanced_accuracy_score(labels, predicted))
