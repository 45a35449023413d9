"""The comparisons, with their settings and the published figures."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from sklearn.base import clone

import gpuenc as ge
from benchmarks.reproduce.plan import Encoding, Method, Normalization, Protocol, Source, Table

SCENES = Protocol("Scene-15", "scene15", 100)
CALTECH = Protocol("Caltech-101", "caltech101", 30)
FACES = Protocol("Extended Yale B", "yaleb_randomfaces.npz", 32)

SVM = ge.LinearSVC(C=10)
EIGHT_REGIONS = [(1, 1), (2, 2), (3, 1)]
THREE_LEVELS = [(1, 1), (2, 2), (4, 4)]

PATCHES = Source(ge.DenseSIFT(step=8, bin_sizes=[4], root=False))
PATCHES_WITH_HOG = Source(ge.FusedFeatures([PATCHES.features, ge.DenseHOG(step=8)]))
DENSE = Source(ge.DenseSIFT(step=4, bin_sizes=[4, 6, 8]), pca=80)
THIN = Source(ge.DenseSIFT(step=8, bin_sizes=[4, 8]), pca=64)
CNN = Source(ge.DeepFeatures("resnet18.a1_in1k", 3, sizes=[224], keep_aspect=False), pca=64, max_side=512)

DICTIONARY = ge.SparseCoding(1024, alpha=0.15, pyramid=THREE_LEVELS, n_samples=100_000, max_iter=10)


def pyramid_matching() -> Iterator[Method]:
    for words, levels in product((200, 400), range(4)):
        encoding = Encoding(PATCHES, ge.BagOfWords(words), ge.BagOfWords(words, levels=levels))
        yield Method(f"{words} words, L = {levels}", encoding, ge.KernelSVC(C=10, kernel="intersection"))


def fisher() -> Iterator[Method]:
    mixture, plain = ge.KDNFisherVector(256), {"pyramid": EIGHT_REGIONS, "improved": False}
    encoding = Encoding(DENSE, mixture, ge.FisherVector(256, **plain))
    yield Method("Plain", encoding, SVM, Normalization(1, 1, False), published="VOC 2007: 47.9")
    yield Method("+ L2", encoding, SVM, Normalization(1, 1))
    yield Method("+ power", encoding, SVM, Normalization(1))
    yield Method("+ pyramid", encoding, SVM, Normalization(8), published="VOC 2007: 58.3; Caltech-101: 77.63")
    encoding = Encoding(DENSE, mixture, ge.KDNFisherVector(256, candidates=20, keep=15, **plain))
    gains = "the row above + 1.6 and + 1.9"
    yield Method("The same with KDN-FV", encoding, SVM, Normalization(8), published=gains)


def neighborhoods(source: Source, K: int, chosen: tuple[int, int]) -> Iterator[Method]:
    """KDN-FV and its rivals at the paper's `chosen` m and k, and then at others."""
    mixture, cells, (m, k) = ge.KDNFisherVector(K), ge.LocalGaussians(K, neighbors=chosen[1]), chosen
    encoders = {
        "Fisher vector": ge.FisherVector(K),
        f"Sparse FV, k = {k}": ge.SparseFisherVector(K, neighbors=k),
        f"Local Gaussians, k = {k}": cells,
        f"KDN-FV, m = {m}, k = {k}, `keep_best`": ge.KDNFisherVector(K, candidates=m, keep=k, keep_best=True),
    }
    for m, k in ((10, 5), (20, 5), (20, 10), (20, 15), (20, 20), (40, 15), (40, 25)):
        title = f"KDN-FV, m = {m}, k = {k}" + " (the paper's)" * ((m, k) == chosen)
        encoders[title] = ge.KDNFisherVector(K, candidates=m, keep=k)
    for title, encoder in encoders.items():
        yield Method(title, Encoding(source, cells if encoder is cells else mixture, encoder), SVM)


def coding() -> Iterator[Method]:
    words = ge.LLC(1024, pyramid=THREE_LEVELS, n_samples=DICTIONARY.n_samples)
    laplacian, hessian = (clone(DICTIONARY).set_params(regularizer=kind) for kind in ("laplacian", "hessian"))
    coders = {
        "LLC": (words, words),
        "Non-negative LLC": (words, clone(words).set_params(nonnegative=True)),
        "ScSPM": (DICTIONARY, DICTIONARY),
        "Laplacian": (laplacian, laplacian),
        "Hessian": (hessian, hessian),
    }
    published = {
        "LLC, SIFT": "Caltech-101, 15: 65.43",
        "Hessian, SIFT + HOG": "Caltech-101: 66.54, 73.51. Scene-15: LLC + 2.83 at 30, + 5.4 at 60",
    }
    for (features, source), coder in product(
        {"SIFT": PATCHES, "SIFT + HOG": PATCHES_WITH_HOG}.items(), coders
    ):
        method = Method(f"{coder}, {features}", Encoding(source, *coders[coder]), SVM)
        yield replace(method, published=published.get(method.title, method.published))


def dictionary_pairs(encoding: Encoding | None, lam: float, reduce: int | None, dpl: str) -> Iterator[Method]:
    for (name, mu), rule in product({"DPL": 0.0, "FDPL": 1e-3}.items(), (1, 2)):
        classifier = ge.DictionaryPairClassifier(30, lam=lam, mu=mu, rule=rule)
        method = Method(f"{name}, rule {rule}", encoding, classifier, reduce=reduce)
        yield replace(method, published=dpl) if (name, rule) == ("DPL", 1) else method
    if encoding:  # C = 10 suits unit vectors only
        yield Method("Linear SVM", encoding, SVM, reduce=reduce)


def _at(protocol: Protocol, *sizes: int) -> list[Protocol]:
    return [Protocol(f"{protocol.title}, {size}", protocol.data, size) for size in sizes]


_CODES = Encoding(Source(ge.DenseSIFT(step=6, bin_sizes=[4], root=False)), DICTIONARY, DICTIONARY)

TABLES = (
    Table("pyramids", [SCENES], [*pyramid_matching()]),
    Table("fisher", [SCENES, CALTECH], [*fisher()]),
    Table("kdn-sift", [SCENES], [*neighborhoods(THIN, 256, (20, 15))]),
    Table("kdn-cnn", [SCENES], [*neighborhoods(CNN, 512, (40, 25))]),
    Table("coding", [*_at(CALTECH, 15, 30), *_at(SCENES, 30, 60, 100)], [*coding()]),
    Table("pairs-faces", [FACES], [*dictionary_pairs(None, 3e-3, None, "97.5")], classifier_times=True),
    Table("pairs-caltech", [CALTECH], [*dictionary_pairs(_CODES, 1e-4, 3000, "73.9")], classifier_times=True),
)
