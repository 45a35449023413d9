"""Improved Fisher vectors of projected descriptors."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import references, vlfeat
from benchmarks.case import OURS, Case, Job, compiled, eager, on_all_cores, resident
from benchmarks.references import Mixture
from benchmarks.source import Source


class Input(NamedTuple):
    sets: np.ndarray
    mixture: Mixture


def prepare(source: Source) -> tuple[Input, np.ndarray]:
    count = source.load.sets
    rows = source.project(source.descriptors(count))
    # Sets of the mean length spare the batched peers any padding.
    sets = rows[: len(rows) // count * count].reshape(count, -1, rows.shape[1])
    return Input(sets, source.mixture), references.fisher_vector(sets[0], source.mixture)


def ours(data: Input, device: str) -> Job:
    from gpuenc.functional import fisher_vector

    arguments = [resident(array, device) for array in (data.sets, *data.mixture)]
    return Job(lambda: fisher_vector(*arguments), lambda: fisher_vector(*arguments)[0])


def vlfeat_fisher(data: Input, device: str) -> Job:
    vlfeat.set_threads(1)
    encode = on_all_cores(lambda x: vlfeat.fisher(x, *data.mixture))
    return Job(lambda: encode(data.sets), lambda: encode(data.sets[:1])[0])


def scikit_image(data: Input, device: str) -> Job:
    encode = on_all_cores(scikit_image_encoder(data.mixture), len(data.sets))
    return Job(lambda: encode(data.sets), lambda: in_vlfeat_layout(encode(data.sets[:1])[0], data.mixture))


def torch_by_image(data: Input, device: str) -> Job:
    import torch

    from benchmarks.torch_peers import fisher_vectors

    sets, *mixture = map(torch.as_tensor, (data.sets, *data.mixture))
    encode = on_all_cores(lambda x: fisher_vectors(x[None], *mixture)[0])
    torch.set_num_threads(1)
    return Job(lambda: encode(sets), lambda: encode(sets[:1])[0])


def torch_batched(mode: Callable[..., Any], data: Input, device: str) -> Job:
    import torch

    from benchmarks.torch_peers import fisher_vectors

    encode = mode(fisher_vectors)
    arguments = [torch.as_tensor(array, device=device) for array in (data.sets, *data.mixture)]
    return Job(lambda: encode(*arguments), lambda: encode(*arguments)[0])


def scikit_image_encoder(mixture: Mixture) -> Callable[[np.ndarray], np.ndarray]:
    from skimage.feature import fisher_vector
    from sklearn.mixture import GaussianMixture

    model = GaussianMixture(len(mixture.weights), covariance_type="diag")
    model.weights_, model.means_, model.covariances_ = mixture
    model.precisions_cholesky_ = mixture.variances**-0.5
    return partial(fisher_vector, gmm=model, improved=True)


def in_vlfeat_layout(vector: np.ndarray, mixture: Mixture) -> np.ndarray:
    """Drop scikit-image's weight block, and undo its sign on the variances' block."""
    first, second = np.split(vector[len(mixture.weights) :].astype(np.float64), 2)
    return np.concatenate([first, -second]) / np.linalg.norm([first, second])


FISHER = Case(
    "fisher",
    "image",
    "the improved Fisher vector, without a pyramid, of an image's descriptors at D = 80 and K = 256. "
    "scikit-image keeps the posteriors under 1e-6, which the reference drops.",
    prepare,
    cpu={OURS: ours, "VLFeat": vlfeat_fisher, "scikit-image": scikit_image, "torch": torch_by_image},
    cuda={
        OURS: ours,
        "torch": partial(torch_batched, eager),
        "torch.compile": partial(torch_batched, compiled),
    },
)
