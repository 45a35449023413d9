"""Steps of EM for a diagonal Gaussian mixture."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import references, vlfeat
from benchmarks.case import CORES, OURS, Case, Job, compiled, eager, resident
from benchmarks.references import Mixture
from benchmarks.source import Source, mixture_of


class Input(NamedTuple):
    rows: np.ndarray
    start: Mixture
    steps: int

    def settings(self, steps: int) -> dict[str, Any]:
        """Parameters for gpuenc and scikit-learn alike. With a whole start, neither runs k-means."""
        weights, means, variances = self.start
        start = {"weights_init": weights, "means_init": means, "precisions_init": 1 / variances}
        return {"n_components": len(weights), "max_iter": steps, "tol": 0, **start}


def prepare(source: Source) -> tuple[Input, np.ndarray]:
    import gpuenc as ge

    rows = source.project(source.rows)
    model = ge.GaussianMixture(source.load.components, max_iter=1, random_state=0, device=source.device)
    with warnings.catch_warnings(action="ignore"):  # a start is meant to be far from converged
        start = mixture_of(model.fit(rows))
    return Input(rows, start, source.load.em_steps), references.em_means(rows, start)


def ours(data: Input, device: str) -> Job:
    import gpuenc as ge

    rows = resident(data.rows, device)

    def fit(steps: int) -> Any:
        return ge.GaussianMixture(**data.settings(steps), device=device).fit(rows)

    return Job(lambda: fit(data.steps), lambda: fit(1).means_, lambda model: model.n_iter_)


def scikit_learn(data: Input, device: str) -> Job:
    from sklearn.mixture import GaussianMixture

    def fit(steps: int) -> Any:
        return GaussianMixture(**data.settings(steps), covariance_type="diag").fit(data.rows)

    return Job(lambda: fit(data.steps), lambda: fit(1).means_, lambda model: model.n_iter_ + 1)


def vlfeat_em(data: Input, device: str) -> Job:
    vlfeat.set_threads(CORES)
    fit = partial(vlfeat.em, data.rows, *data.start)
    return Job(lambda: fit(data.steps), lambda: fit(1)[1], lambda _: data.steps + 1)


def plain_torch(mode: Callable[..., Any], data: Input, device: str) -> Job:
    import torch

    from benchmarks.torch_peers import em_step

    step = mode(em_step)
    rows, *start = (torch.as_tensor(array, device=device) for array in (data.rows, *data.start))

    def fit(steps: int) -> Any:
        powers, mixture = torch.cat([rows, rows * rows], dim=1), start
        for _ in range(steps):
            mixture = step(powers, *mixture)
        return mixture

    return Job(lambda: fit(data.steps), lambda: fit(1)[1], lambda _: data.steps)


EM = Case(
    "em",
    "step",
    "128,000 × 80 rows and 256 components, from one start; the error is that of the first step's means. "
    "A peer's closing pass counts as a whole step.",
    prepare,
    cpu={OURS: ours, "scikit-learn": scikit_learn, "VLFeat": vlfeat_em},
    cuda={OURS: ours, "torch": partial(plain_torch, eager), "torch.compile": partial(plain_torch, compiled)},
)
