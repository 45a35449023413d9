"""A ctypes binding of VLFeat 0.9.21 (Debian's `libvlfeat1`), the oracle of the tests and a peer in timings.

Every call releases the GIL, so a thread pool spreads images over the cores.
"""

import ctypes
import ctypes.util
import math
from collections.abc import Sequence
from ctypes import POINTER, c_double, c_float, c_int, c_int64, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

_DATA_TYPES = {np.dtype(np.float32): 1, np.dtype(np.float64): 2}
_PAD_BY_CONTINUITY, _TRANSPOSE = 1, 4
_FISHER_IMPROVED = 3
_VLAD_PER_BLOCK, _VLAD_ROOT, _VLAD_MASS = 1, 2, 8


class _DenseSiftFilter(ctypes.Structure):
    """The start of `VlDsiftFilter`, whose accessors are inline and so absent from the library."""

    _fields_ = (
        ("image_size", c_int * 2),
        ("steps", c_int * 2),
        ("lower_bounds", c_int * 2),
        ("upper_bounds", c_int * 2),
        ("geometry", c_int * 5),
        ("flat_window", c_int),
        ("window_size", c_double),
        ("n_frames", c_int),
        ("descriptor_size", c_int),
        ("frames", POINTER(c_double)),  # x, y, scale, contrast
        ("descriptors", POINTER(c_float)),
    )


_FILTER, _MIXTURE, _SIZE = POINTER(_DenseSiftFilter), c_void_p, c_uint64
_ARRAY = np.ctypeslib.ndpointer(flags="C_CONTIGUOUS")
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "vl_dsift_new_basic": (_FILTER, c_int, c_int, c_int, c_int),
    "_vl_dsift_update_buffers": (None, _FILTER),
    "vl_dsift_process": (None, _FILTER, _ARRAY),
    "vl_dsift_delete": (None, _FILTER),
    "vl_imconvcol_vf": (None, _ARRAY, _SIZE, _ARRAY, *[_SIZE] * 3, _ARRAY, c_int64, c_int64, c_int, c_uint),
    "vl_fisher_encode": (_SIZE, _ARRAY, c_uint, _ARRAY, _SIZE, _SIZE, _ARRAY, _ARRAY, _ARRAY, _SIZE, c_int),
    "vl_vlad_encode": (None, _ARRAY, c_uint, _ARRAY, _SIZE, _SIZE, _ARRAY, _SIZE, _ARRAY, c_int),
    "vl_gmm_new": (_MIXTURE, c_uint, _SIZE, _SIZE),
    "vl_gmm_set_max_num_iterations": (None, _MIXTURE, _SIZE),
    "vl_gmm_set_priors": (None, _MIXTURE, _ARRAY),
    "vl_gmm_set_means": (None, _MIXTURE, _ARRAY),
    "vl_gmm_set_covariances": (None, _MIXTURE, _ARRAY),
    "vl_gmm_set_initialization": (None, _MIXTURE, c_int),
    "vl_gmm_cluster": (c_double, _MIXTURE, _ARRAY, _SIZE),
    "vl_gmm_get_priors": (c_void_p, _MIXTURE),
    "vl_gmm_get_means": (c_void_p, _MIXTURE),
    "vl_gmm_get_covariances": (c_void_p, _MIXTURE),
    "vl_gmm_delete": (None, _MIXTURE),
    "vl_kdforest_new": (c_void_p, c_uint, _SIZE, _SIZE, c_int),
    "vl_kdforest_build": (None, c_void_p, _SIZE, _ARRAY),
    "vl_kdforest_query_with_array": (_SIZE, c_void_p, _ARRAY, _SIZE, _SIZE, _ARRAY, _ARRAY),
    "vl_kdforest_delete": (None, c_void_p),
    "vl_set_num_threads": (None, _SIZE),
}
_CUSTOM_START, _EUCLIDEAN = 2, 1


@cache
def _library() -> ctypes.CDLL:
    path = ctypes.util.find_library("vl")
    if path is None:
        raise ModuleNotFoundError("VLFeat is not installed: apt-get install libvlfeat1", name="vlfeat")
    library = ctypes.CDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def available() -> bool:
    try:
        _library()
    except ModuleNotFoundError:
        return False
    return True


def set_threads(count: int) -> None:
    """Set the size of VLFeat's own OpenMP team, which serves `fisher`, `vlad` and `em`."""
    _library().vl_set_num_threads(count)


def dense_sift(
    image: np.ndarray, step: int, bin_size: int, offset: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flat-window `vl_dsift` of an H×W image, with the first cell at (offset, offset).

    Returns the (N, 2) centres as x and y, the (N, 128) descriptors and their (N,) contrast.
    """
    library, image = _library(), np.ascontiguousarray(image, np.float32)
    height, width = image.shape
    if min(height, width) <= offset + 3 * bin_size:
        return np.empty((0, 2)), np.empty((0, 128), np.float32), np.empty(0)
    handle = library.vl_dsift_new_basic(width, height, step, bin_size)
    try:
        state = handle.contents
        state.lower_bounds, state.flat_window, state.window_size = (offset, offset), True, 2.0
        library._vl_dsift_update_buffers(handle)
        library.vl_dsift_process(handle, image)
        frames = np.ctypeslib.as_array(state.frames, (state.n_frames, 4)).copy()
        descriptors = np.ctypeslib.as_array(state.descriptors, (state.n_frames, 128)).copy()
    finally:
        library.vl_dsift_delete(handle)
    return frames[:, :2], descriptors, frames[:, 3]


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur with replicated borders: `vl_imsmooth`, but out to 4σ as in `vl_phow`, not 3σ."""
    radius = math.ceil(4 * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    taps = (taps / taps.sum()).astype(np.float32)
    image = np.ascontiguousarray(image, np.float32)
    for _ in range(2):  # each pass filters the columns and transposes
        height, width = image.shape
        flags = _PAD_BY_CONTINUITY | _TRANSPOSE
        result = np.empty((width, height), np.float32)
        _library().vl_imconvcol_vf(
            result, height, image, width, height, width, taps, -radius, radius, 1, flags
        )
        image = result
    return image


def phow(
    image: np.ndarray,
    step: int,
    bin_sizes: Sequence[int],
    contrast_threshold: float = 0.005,
    root: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """The (N, 2) centres and (N, 128) descriptors of an image in [0, 1], one bin size after another."""
    scales = []
    for bin_size in bin_sizes:
        offset = math.floor(1.5 * (max(bin_sizes) - bin_size))
        frames, descriptors, contrast = dense_sift(blur(image, bin_size / 6), step, bin_size, offset)
        if root:
            descriptors /= np.maximum(descriptors @ np.ones(128, np.float32), 1e-30)[:, None]
            # VLFeat's running sums can leave an empty bin just below zero.
            np.sqrt(np.abs(descriptors, out=descriptors), out=descriptors)
        descriptors[contrast < contrast_threshold] = 0
        scales.append((frames, descriptors))
    all_frames, all_descriptors = zip(*scales, strict=True)
    return np.concatenate(all_frames), np.concatenate(all_descriptors)


def fisher(
    x: np.ndarray, weights: np.ndarray, means: np.ndarray, variances: np.ndarray, improved: bool = True
) -> np.ndarray:
    """The (2KD,) Fisher vector of (N, D) descriptors, in their type."""
    data_type, (x, weights, means, variances) = _in_one_type(x, weights, means, variances)
    vector = np.empty(2 * means.size, x.dtype)
    flags = _FISHER_IMPROVED * improved
    _library().vl_fisher_encode(
        vector, data_type, means, x.shape[1], len(means), variances, weights, x, len(x), flags
    )
    return vector


def vlad(
    x: np.ndarray,
    centers: np.ndarray,
    assignments: np.ndarray | None = None,
    *,
    mass: bool = False,
    root: bool = False,
    per_block: bool = True,
) -> np.ndarray:
    """The (KD,) unit-length VLAD of (N, D) descriptors, in their type.

    `assignments` holds (N, K) weights; by default each row goes to its nearest centre.
    """
    if assignments is None:
        exact = np.asarray(centers, np.float64)
        assignments = np.eye(len(exact))[((exact**2).sum(axis=1) - 2 * x @ exact.T).argmin(axis=1)]
    data_type, (x, centers, assignments) = _in_one_type(x, centers, assignments)
    vector = np.empty(centers.size, x.dtype)
    flags = _VLAD_MASS * mass | _VLAD_ROOT * root | _VLAD_PER_BLOCK * per_block
    _library().vl_vlad_encode(
        vector, data_type, centers, x.shape[1], len(centers), x, len(x), assignments, flags
    )
    return vector


def em(
    x: np.ndarray, weights: np.ndarray, means: np.ndarray, variances: np.ndarray, steps: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights, means and variances after `steps` steps of diagonal EM, in the type of `x`.

    VLFeat leaves small posteriors out of its sums, ends with one more expectation pass, and stops
    early once the likelihood moves by under 1e-5.
    """
    library = _library()
    data_type, (x, weights, means, variances) = _in_one_type(x, weights, means, variances)
    mixture = library.vl_gmm_new(data_type, x.shape[1], len(means))

    def fetch(address: int, start: np.ndarray) -> np.ndarray:
        result = np.empty_like(start)
        ctypes.memmove(result.ctypes.data, address, result.nbytes)
        return result

    try:
        library.vl_gmm_set_initialization(mixture, _CUSTOM_START)
        library.vl_gmm_set_priors(mixture, weights)
        library.vl_gmm_set_means(mixture, means)
        library.vl_gmm_set_covariances(mixture, variances)
        library.vl_gmm_set_max_num_iterations(mixture, steps)
        library.vl_gmm_cluster(mixture, x, len(x))
        return (
            fetch(library.vl_gmm_get_priors(mixture), weights),
            fetch(library.vl_gmm_get_means(mixture), means),
            fetch(library.vl_gmm_get_covariances(mixture), variances),
        )
    finally:
        library.vl_gmm_delete(mixture)


def _in_one_type(x: np.ndarray, *others: np.ndarray) -> tuple[int, list[np.ndarray]]:
    """VLFeat's code for the type of `x`, and all the arrays as contiguous ones of that type."""
    if x.dtype not in _DATA_TYPES:
        raise TypeError(f"VLFeat takes float32 or float64, not {x.dtype}")
    return _DATA_TYPES[x.dtype], [np.ascontiguousarray(array, x.dtype) for array in (x, *others)]


def nearest(x: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """(N,) index of the nearest centre, by an exact search of one k-d tree. Both arrays are float32."""
    library = _library()
    labels, distances = np.empty(len(x), np.uint32), np.empty(len(x), x.dtype)
    tree = library.vl_kdforest_new(_DATA_TYPES[x.dtype], x.shape[1], 1, _EUCLIDEAN)
    try:
        library.vl_kdforest_build(tree, len(centers), centers)
        library.vl_kdforest_query_with_array(tree, labels, 1, len(x), distances, x)
    finally:
        library.vl_kdforest_delete(tree)
    return labels
