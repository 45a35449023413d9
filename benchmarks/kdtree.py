"""VLFeat's k-d tree, with which its VLAD tutorial assigns descriptors to centres."""

from ctypes import c_int, c_uint, c_void_p

import numpy as np

from benchmarks.vlfeat import _ARRAY, _DATA_TYPES, _SIZE, _library

_EUCLIDEAN = 1


def nearest(x: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """(N,) index of the nearest centre, by an exact search of one tree. Both arrays are float32."""
    library = _library()
    library.vl_kdforest_new.restype = c_void_p
    library.vl_kdforest_new.argtypes = c_uint, _SIZE, _SIZE, c_int
    library.vl_kdforest_build.argtypes = c_void_p, _SIZE, _ARRAY
    library.vl_kdforest_query_with_array.argtypes = c_void_p, _ARRAY, _SIZE, _SIZE, _ARRAY, _ARRAY
    library.vl_kdforest_delete.argtypes = (c_void_p,)

    labels, distances = np.empty(len(x), np.uint32), np.empty(len(x), x.dtype)
    tree = library.vl_kdforest_new(_DATA_TYPES[x.dtype], x.shape[1], 1, _EUCLIDEAN)
    try:
        library.vl_kdforest_build(tree, len(centers), centers)
        library.vl_kdforest_query_with_array(tree, labels, 1, len(x), distances, x)
    finally:
        library.vl_kdforest_delete(tree)
    return labels
