import io
import sys

import matplotlib as mpl
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.pipeline import make_pipeline

import gpuenc as ge
from tests.fixtures.networks import small_cnn
from tests.fixtures.pictures import stripes

mpl.use("agg")

HEIGHT, WIDTH, SIDE = 64, 96, 28
LABELS = ["$\\across{$", "upright"] * 8
PYRAMID = [(1, 1), (2, 1)]


def planted(angle, seed, corner=None):
    """Noise, with a square of stripes somewhere."""
    rng = np.random.default_rng([angle, seed])
    picture = rng.normal(128, 12, (HEIGHT, WIDTH)).astype(np.uint8)
    top, left = corner or rng.integers([HEIGHT - SIDE, WIDTH - SIDE])
    picture[top : top + SIDE, left : left + SIDE] = stripes(angle, seed, SIDE)
    return picture


PICTURES = [planted(90 * (seed % 2), seed) for seed in range(len(LABELS))]


def on_sift(encoder, step=4, **settings):
    return ge.ImageEncoder(ge.DenseSIFT(step, [3]), encoder=encoder, random_state=0, **settings)


def fitted(encoder, *steps):
    return make_pipeline(encoder, *steps or [ge.LinearSVC(C=10)]).fit(PICTURES, LABELS)


MODELS = {
    "fisher": lambda: fitted(on_sift(ge.FisherVector(1, pyramid=PYRAMID, power=0.25), pca=8)),
    "kdn": lambda: fitted(on_sift(ge.KDNFisherVector(4, candidates=3, keep=2, weight_block=True), pca=8)),
    "vlad": lambda: fitted(on_sift(ge.VLAD(1, pyramid=PYRAMID, power=0.5))),
    "soft vlad": lambda: fitted(on_sift(ge.VLAD(1, assignment="soft"))),
    "cosine vlad": lambda: fitted(on_sift(ge.VLAD(1, assignment="cosine"))),
    "words": lambda: fitted(on_sift(ge.BagOfWords(8, levels=1))),
    **{
        kernel: lambda kernel=kernel: fitted(on_sift(ge.BagOfWords(8)), ge.KernelSVC(10, kernel=kernel))
        for kernel in ("intersection", "chi2", "hellinger")
    },
    "llc": lambda: fitted(on_sift(ge.LLC(16, neighbors=2, pyramid=PYRAMID))),
    "sparse": lambda: fitted(on_sift(ge.SparseCoding(16, max_iter=4, n_samples=1000))),
    "reduced": lambda: fitted(on_sift(ge.BagOfWords(8)), ge.PCA(2, whiten=True), ge.LinearSVC()),
    "joined": lambda: fitted(
        ge.ConcatenatedEncoder([on_sift(ge.BagOfWords(8)), on_sift(ge.VLAD(1), 6)], [2, 1])
    ),
    "deep": lambda: fitted(
        ge.ImageEncoder(ge.DeepFeatures(small_cnn(), "first", sizes=[78]), encoder=ge.FisherVector(1))
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_heat_adds_up_to_the_score_and_a_planted_patch_gets_what_its_removal_costs(name):
    model = MODELS[name]()
    for angle, label, sign, (top, left) in ((0, LABELS[0], -1, (4, 60)), (90, LABELS[1], 1, (32, 8))):
        picture = planted(angle, 99, (top, left))
        found = ge.plot.explain(model, picture)
        assert (found.label, found.heat.shape) == (label, picture.shape)
        emptied, patch = picture.copy(), np.s_[top : top + SIDE, left : left + SIDE]
        emptied[patch] = picture[:SIDE, 30 : 30 + SIDE]
        score, without = sign * model.decision_function([picture, emptied])
        assert found.heat.sum() + found.baseline == pytest.approx(score, abs=1e-4)
        # The patch is an eighth of the picture, and its descriptors reach beyond it.
        assert 1 / 3 < found.heat[patch].sum() / (score - without) < 1.1


def loop_terms(encoder, x):
    """Each row's own statistic, in float64 from the formulas."""
    if isinstance(encoder, ge.FisherVector):
        weights, means, variances = (
            encoder.mixture_.weights_,
            encoder.mixture_.means_,
            encoder.mixture_.covariances_,
        )
        z = (x[:, None] - means) / np.sqrt(variances)
        q = weights * np.exp(-0.5 * (z**2 + np.log(variances)).sum(axis=2))
        q = (q / q.sum(axis=1, keepdims=True))[..., None]
        return np.stack([q * z, q * (z**2 - 1)], axis=1).reshape(len(x), -1)
    if isinstance(encoder, ge.SparseCoding):
        return np.abs(encoder.dictionary_.transform(x / np.linalg.norm(x, axis=1, keepdims=True)))
    centers = encoder.kmeans_.cluster_centers_.astype(float)
    nearest, terms = cdist(x, centers).argsort(axis=1), np.zeros((len(x), len(centers)))
    if isinstance(encoder, ge.LLC):
        for row, near in enumerate(nearest[:, :2]):
            local = (centers[near] - x[row]) @ (centers[near] - x[row]).T
            code = np.linalg.solve(local + 1e-4 * np.trace(local) * np.eye(2), np.ones(2))
            terms[row, near] = code / code.sum()
        return terms
    terms[np.arange(len(x)), nearest[:, 0]] = 1
    return (
        (terms[..., None] * (x[:, None] - centers)).reshape(len(x), -1)
        if isinstance(encoder, ge.VLAD)
        else terms
    )


@pytest.mark.parametrize(
    "encoder",
    [
        ge.FisherVector(2),
        ge.VLAD(3, power=0.5),
        ge.BagOfWords(5),
        ge.LLC(6, neighbors=2),
        ge.SparseCoding(6, max_iter=2),
    ],
    ids=lambda encoder: type(encoder).__name__,
)
def test_each_patch_gets_the_credit_of_the_definition(encoder, device):
    """The patches do not overlap, and each has a tile of its own."""
    model = fitted(on_sift(encoder.set_params(pyramid=PYRAMID), 12, pca=4, device=device))
    picture, steps = planted(90, 99), model[0]
    sets = steps.pca_.transform(steps.features_.transform([picture]))
    terms, (x, y) = loop_terms(steps.encoder_, sets.values.double().numpy()), sets.positions.numpy().T
    vector, expected = steps.transform([picture]).reshape(3, -1), np.zeros(len(terms))
    for inside, values, weights in zip(
        [y < 1, y < 0.5, y >= 0.5], vector, model[1].coef_.reshape(3, -1), strict=True
    ):
        for column, value, weight in zip(terms[inside].T, values, weights, strict=True):
            by_maximum = isinstance(encoder, ge.LLC | ge.SparseCoding)
            claims = column == column.max() if by_maximum else (column * np.sign(value)).clip(min=0)
            expected[inside] += weight * value * claims / (claims.sum() or 1)
    heat = ge.plot.explain(model, picture, "upright").heat
    sums = [
        heat[max(round(v - 6), 0) : round(v + 6), max(round(u - 6), 0) : round(u + 6)].sum()
        for u, v in zip(x * WIDTH, y * HEIGHT, strict=True)
    ]
    assert_allclose(sums, expected, atol=1e-3 * np.abs(expected).max())


def test_a_scaled_picture_a_tensor_and_a_tiny_picture():
    model = fitted(on_sift(ge.BagOfWords(8), max_side=WIDTH))
    picture = planted(90, 99, (32, 8))
    expected = ge.plot.explain(model, picture).heat
    assert_allclose(ge.plot.explain(model, torch.tensor(picture).expand(3, -1, -1)).heat, expected, atol=1e-7)
    doubled = ge.plot.explain(model, picture.repeat(2, axis=0).repeat(2, axis=1)).heat
    assert np.corrcoef(doubled[::2, ::2].ravel(), expected.ravel())[0, 1] > 0.9
    with pytest.warns(UserWarning, match="too small"):
        tiny = ge.plot.explain(model, picture[:4, :4])
    assert (tiny.heat.any(), tiny.score) == (False, tiny.baseline)


def test_what_cannot_be_explained_says_why():
    words, sets = on_sift(ge.BagOfWords(4)), ge.DenseSIFT(8, [3]).transform(PICTURES)
    for model, label, message in [
        (fitted(words), "cat", "no class 'cat'"),
        (words, None, "no classifier"),
        (fitted(words, ge.DictionaryPairClassifier(1, max_iter=1)), None, "DictionaryPairClassifier cannot"),
        (fitted(words, ge.PCA(2), ge.KernelSVC()), None, "PCA and a KernelSVC cannot"),
        (fitted(on_sift(ge.MPP(ge.VLAD(2)))), None, "MPP mixes"),
        (make_pipeline(ge.VLAD(2), ge.LinearSVC()).fit(sets, LABELS), None, "takes descriptors"),
    ]:
        with pytest.raises(ValueError, match=message):
            ge.plot.explain(model, PICTURES[0], label)


def test_a_word_that_is_a_patchs_descriptor_finds_that_patch_and_then_others_apart():
    sift = ge.DenseSIFT(4, [3])
    sets = sift.transform(PICTURES)
    row, centers = int(sets.offsets[5]) + 100, sets[5][[0, 100]]
    model = make_pipeline(sift, ge.VLAD.from_centers(centers))
    patches = ge.plot.find_patches(model, PICTURES, 1, count=30)[1]
    middle = sets.positions[row].numpy() * [WIDTH, HEIGHT]
    assert patches[0][:2] == (pytest.approx(0, abs=1e-5), 5)
    assert_allclose(np.reshape(patches[0].box, (2, 2)) * [WIDTH, HEIGHT], [middle - 6, middle + 6], atol=1e-3)
    others = [cdist(rows, centers[1:]).min() for image, rows in enumerate(sets) if image != 5]
    assert next(patch.distance for patch in patches if patch.image != 5) == pytest.approx(
        min(others), abs=1e-5
    )
    corners = np.array(
        [[100 * patch.image, *np.multiply(patch.box[2:], [WIDTH, HEIGHT])] for patch in patches]
    )
    assert np.sort(cdist(corners, corners, "chebyshev"))[:, 1].min() > 11.9
    with pytest.raises(ValueError, match="from 0 to 1, not 2"):
        ge.plot.find_patches(model, PICTURES, [0, 2])


@pytest.mark.parametrize("name", ["kdn", "sparse"])
def test_figures_draw_and_keep_names_as_text(name):
    model = MODELS[name]()
    heat, patches = (
        ge.plot.heat_map(model, PICTURES[0]),
        ge.plot.nearest_patches(model, PICTURES[:2], [0, 3], 2),
    )
    for figure in (heat, patches):
        figure.savefig(io.BytesIO(), dpi=30)  # as mathematics, the class's name would raise here
        mpl.pyplot.close(figure)
    assert heat.axes[0].get_title().startswith(LABELS[0])
    assert [len(ax.images) for ax in patches.axes] == [1] * 4


def test_only_drawing_needs_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    model = MODELS["words"]()
    assert ge.plot.explain(model, PICTURES[0]).label == LABELS[0]
    with pytest.raises(ImportError, match=r"pip install '\.\[plot\]'"):
        ge.plot.heat_map(model, PICTURES[0])
