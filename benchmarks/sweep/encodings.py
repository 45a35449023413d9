"""Every encoding, as a function and as an estimator, from one small set to one of two million rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import OURS, Contender, Job, eager, resident
from benchmarks.cases import fisher, gram, kdn, sparse, words
from benchmarks.sweep.corpus import Corpus
from benchmarks.sweep.probe import Probe

MAX_SCORES = 2**28  # in the N × K matrix of a peer that holds it whole
SIGMA = 0.1  # so wide that every centre has a share of every row


class Shape(NamedTuple):
    sets: int
    rows: int
    width: int
    words: int
    dtype: str = "float32"

    def __str__(self) -> str:
        wide = ", float64" * (self.dtype == "float64")
        return f"{self.sets:,} × {self.rows:,} rows, D {self.width:,}, K {self.words:,}{wide}"


SMALL, IMAGE, TINY_SETS = Shape(1, 200, 64, 64), Shape(1, 10_000, 80, 256), Shape(10_000, 5, 64, 64)
HUGE = Shape(1, 2_000_000, 64, 64)
TENTHS = {TINY_SETS: TINY_SETS._replace(sets=1000), HUGE: HUGE._replace(rows=200_000)}
SHAPES = (
    *(SMALL, IMAGE, *TENTHS.values(), *TENTHS),
    *(Shape(8, 10_000, 16, 16), Shape(8, 10_000, 16, 256), Shape(2, 4000, 64, 4096)),
    *(Shape(8, 1000, 1536, 16), Shape(2, 1000, 1536, 256), IMAGE._replace(sets=2, dtype="float64")),
)
VOCABULARY = Shape(2, 1000, 128, 65_536)


def _with_mixture(shape: Shape, corpus: Corpus) -> fisher.Input:
    mixture = corpus.mixture(shape.words, shape.width)
    typed = type(mixture)(*(part.astype(shape.dtype) for part in mixture))
    return fisher.Input(corpus.sets(*shape[:3]).astype(shape.dtype, copy=False), typed)


def _with_centers(shape: Shape, corpus: Corpus) -> words.Input:
    arrays = corpus.sets(*shape[:3]), corpus.centers(shape.words, shape.width)
    return words.Input(*(array.astype(shape.dtype, copy=False) for array in arrays))


def _with_directions(shape: Shape, corpus: Corpus) -> kdn.Input:
    directions = np.random.default_rng(0).standard_normal((shape.words, shape.width), np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return kdn.Input(*_with_mixture(shape, corpus), directions, 20, 15)


def _with_atoms(shape: Shape, corpus: Corpus) -> sparse.Input:
    unit = (part / np.linalg.norm(part, axis=-1, keepdims=True) for part in _with_centers(shape, corpus))
    return sparse.Input(*unit)


def _histograms(rows: int, others: int, bins: int, corpus: Corpus) -> gram.Input:
    return gram.Input(corpus.rows(rows, bins, seed=0), corpus.rows(others, bins, seed=1))


def variant(name: str, data: fisher.Input, device: str) -> Job:
    from gpuenc import functional

    return Job(partial(getattr(functional, name), *(resident(x, device) for x in (data.sets, *data.mixture))))


def estimator(name: str, data: Any, device: str) -> Job:
    """`transform` of a list, as users hold their sets."""
    import gpuenc as ge

    kind = getattr(ge, name)
    model = (getattr(kind, "from_mixture", None) or kind.from_centers)(data[1], device=device)
    encode = partial(model.transform, [resident(rows, device) for rows in data.sets])
    return Job(encode, lambda: encode()[0])


def torch_from_list(name: str, data: Any, device: str) -> Job:
    """The estimators' torch peer, which has the same list to join, in the quickest way."""
    import torch

    from benchmarks import torch_peers, torch_words

    fisher_input = isinstance(data, fisher.Input)
    function = getattr(torch_peers if fisher_input else torch_words, name)
    codebook = [torch.as_tensor(a, device=device) for a in (data.mixture if fisher_input else [data.centers])]
    sets = [resident(rows, device) for rows in data.sets]

    def encode() -> Any:
        rows = torch.from_numpy(np.concatenate(sets)) if device == "cpu" else torch.cat(sets)
        return function(rows.view(data.sets.shape), *codebook)

    return Job(encode, lambda: encode()[0])


def backward(ours: bool, data: fisher.Input, device: str) -> Job:
    """The vectors, and their gradients for the rows and the mixture."""
    import torch

    from benchmarks.torch_peers import fisher_vectors
    from gpuenc.functional import fisher_vector

    encode = fisher_vector if ours else fisher_vectors
    leaves = [torch.tensor(array, device=device, requires_grad=True) for array in (data.sets, *data.mixture)]
    return Job(lambda: torch.autograd.grad(encode(*leaves).sum(), leaves))


def soft_vlad(data: words.Input, device: str) -> Job:
    import torch
    from torch.nn.functional import linear, normalize

    x, centers = (torch.as_tensor(array, device=device) for array in data)

    def encode() -> Any:
        q = (linear(x, centers, -0.5 * (centers**2).sum(dim=1)) / SIGMA**2).softmax(dim=2)
        return normalize(normalize(q.mT @ x - q.sum(dim=1)[..., None] * centers, dim=2).flatten(1))

    return Job(encode)  # it keeps the weights under 1e-6, so its nearly empty blocks differ


WORD_ENCODINGS: dict[str, Callable[..., Any]] = {
    "BagOfWords": words.bag_of_words,
    "VLAD": words.vlad,
    "LLC": words.llc,
}
FISHER_PEERS = {"scikit-image": fisher.scikit_image, "torch": partial(fisher.torch_batched, eager)}


def _word_peers(encoding: Callable[..., Any], shape: Shape) -> dict[str, Contender]:
    peers: dict[str, Contender] = {"torch": partial(words.torch_batched, encoding.__name__, eager)}
    too_large = encoding is words.vlad and shape.words**2 > MAX_SCORES
    if shape.dtype == "float32" and not too_large:  # faiss has no other type
        peers["faiss"] = partial(words.with_faiss, encoding)
    return peers


def probes() -> Iterator[Probe]:
    def probe(name: str, shape: Shape, prepare: Any, ours: Contender, peers: dict[str, Contender]) -> Probe:
        tenth = f"{name}: {TENTHS[shape]}" if shape in TENTHS and name.islower() else None
        return Probe(f"{name}: {shape}", partial(prepare, shape), {OURS: ours, **peers}, tenth)

    for shape in SHAPES:
        yield probe("fisher_vector", shape, _with_mixture, fisher.ours, FISHER_PEERS)
    for shape in (SMALL, TINY_SETS):
        peers = FISHER_PEERS | {"torch": partial(torch_from_list, "fisher_vectors")}
        yield probe("FisherVector", shape, _with_mixture, partial(estimator, "FisherVector"), peers)
    for shape in (SMALL, IMAGE):
        peers = {"torch": partial(kdn.torch_batched, eager)}
        yield probe("kdn_fisher_vector", shape, _with_directions, kdn.ours, peers)
        for name in ("sparse_fisher_vector", "local_gaussians"):  # beside the plain Fisher vector
            yield probe(name, shape, _with_mixture, partial(variant, name), FISHER_PEERS)
        soft = partial(words.ours, "vlad", assignment="soft", sigma=SIGMA)
        yield probe("soft vlad", shape, _with_centers, soft, {"torch": soft_vlad})
    for shape in (Shape(8, 200, 256, 64), IMAGE):
        peers = {"torch": partial(backward, False)}
        yield probe("fisher_vector and its gradients", shape, _with_mixture, partial(backward, True), peers)
    for name, encoding in WORD_ENCODINGS.items():
        function = encoding.__name__
        for shape in (*SHAPES, VOCABULARY):
            peers = _word_peers(encoding, shape)
            if encoding is words.llc and shape == HUGE:  # each of their temporaries would take 2.6 GB
                peers = {}
            yield probe(function, shape, _with_centers, partial(words.ours, function), peers)
        for shape in (SMALL, TINY_SETS):
            peers = _word_peers(encoding, shape) | {"torch": partial(torch_from_list, function)}
            yield probe(name, shape, _with_centers, partial(estimator, name), peers)
    for shape in (Shape(1, 100, 128, 1024), Shape(1, 5000, 16, 64), Shape(1, 500, 1536, 256)):
        yield probe("sparse_codes", shape, _with_atoms, sparse.ours, {"SPAMS": sparse.with_spams})
    for sizes in ((1, 5000, 4096), (3000, 3000, 16), (200, 200, 65_536)):
        name = "intersection_kernel: {:,} × {:,} of {:,} bins".format(*sizes)
        yield Probe(name, partial(_histograms, *sizes), {OURS: gram.ours, "faiss": gram.faiss_l1})
