"""The lasso, and the cost of its Hessian regulariser."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import CORES, OURS, Case, Job, resident
from benchmarks.source import Source

ALPHA = 0.15
CHECKED_ROWS = 50


class Input(NamedTuple):
    sets: np.ndarray
    atoms: np.ndarray


def prepare(source: Source) -> tuple[Input, np.ndarray]:
    from sklearn.linear_model import Lasso

    import gpuenc as ge

    sift, count = ge.DenseSIFT(8, (4,), root=False, device=source.device), source.load.sets
    described = sift.transform(source.images(count + source.load.training_images))
    model = ge.DictionaryLearning(source.load.clusters, max_iter=5, random_state=0, device=source.device)
    atoms, rows = model.fit(described[count:]).components_, described[:count].values.numpy(force=True)
    data = Input(rows[: len(rows) // count * count].reshape(count, -1, rows.shape[1]), atoms)
    exact = Lasso(ALPHA / atoms.shape[1], fit_intercept=False, tol=1e-10, max_iter=10**6, precompute=True)
    return data, _objectives(data, exact.fit(atoms.T.astype(float), _checked(data).T.astype(float)).coef_)


def _checked(data: Input) -> np.ndarray:
    rows = np.concatenate(data.sets)
    return rows[:: len(rows) // CHECKED_ROWS]


def _objectives(data: Input, codes: Any) -> np.ndarray:
    codes = np.asarray(codes.cpu() if hasattr(codes, "cpu") else codes, float)
    return 0.5 * ((_checked(data) - codes @ data.atoms) ** 2).sum(axis=1) + ALPHA * np.abs(codes).sum(axis=1)


def ours(data: Input, device: str) -> Job:
    from gpuenc.functional import sparse_codes

    rows, atoms = resident(np.concatenate(data.sets), device), resident(data.atoms, device)
    return Job(
        lambda: sparse_codes(rows, atoms, ALPHA),
        lambda: _objectives(data, sparse_codes(resident(_checked(data), device), atoms, ALPHA)),
        lambda _: len(data.sets),
    )


def with_spams(data: Input, device: str) -> Job:
    import spams  # type: ignore[import-not-found]

    def code(rows: np.ndarray) -> Any:
        return spams.lasso(np.asfortranarray(rows.T), D=data.atoms.T, lambda1=ALPHA, mode=2, numThreads=CORES)

    rows = np.concatenate(data.sets)
    return Job(
        lambda: code(rows),
        lambda: _objectives(data, code(_checked(data)).toarray().T),
        lambda _: len(data.sets),
    )


def prepare_encoders(source: Source) -> tuple[Any, np.ndarray]:
    """The recipes' encoders, briefly fitted, with their own descriptors of the same pictures."""
    import gpuenc as ge
    from gpuenc.recipes.recipe import load_recipe

    load, inputs = source.load, {}
    settings = [f"encoder.n_components={load.clusters}", "encoder.max_iter=5", f"n_samples={load.rows // 4}"]
    for name in ("scspm", "hsc"):
        model = load_recipe(name, settings, source.device).encoder.set_params(random_state=0)
        model.fit(source.paths(load.training_images))
        inputs[name] = model.encoder_, model.features_.transform(source.images(load.sets))
    encoder, sets = inputs["hsc"]
    with ge.use_backend("torch"):
        return inputs, encoder.transform(sets[:1].with_values(sets[0].double()))[0].numpy(force=True)


def encoding(name: str, changes: dict[str, Any], inputs: Any, device: str) -> Job:
    from copy import deepcopy

    encoder, sets = deepcopy(inputs[name][0]).set_params(**changes), inputs[name][1].to(device)
    same = name == "hsc" and not changes
    return Job(lambda: encoder.transform(sets), (lambda: encoder.transform(sets[:1])[0]) if same else None)


LASSO = Case(
    "lasso",
    "image",
    "the codes of an image's SIFT at step 8 (about 900 descriptors), for 1,024 learned atoms and α = 0.15. "
    "gpuenc's are dense and SPAMS's sparse. The error is that of the objectives, from scikit-learn's.",
    prepare,
    cpu={OURS: ours, "SPAMS": with_spams},
    cuda={OURS: ours},
)
_ENCODERS = {
    OURS: partial(encoding, "hsc", {}),
    "no regulariser": partial(encoding, "hsc", {"regularizer": None}),
    "scspm recipe": partial(encoding, "scspm", {}),
}
HSC = Case(
    "hsc",
    "image",
    "the `hsc` recipe's encoder, graph included, beside plain coding of the same descriptors with the same "
    "atoms and α, and beside the `scspm` recipe's, which has SIFT alone and twice the α.",
    prepare_encoders,
    cpu=_ENCODERS,
    cuda=_ENCODERS,
)
