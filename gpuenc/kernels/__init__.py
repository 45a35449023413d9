"""The primitives that every method is built from, and the only code that knows about back ends.

Each is defined and documented by its torch body. Tensor arguments are contiguous, finite, and share
one device and one floating-point type.
"""

from gpuenc.kernels.backends import Primitive
from gpuenc.kernels.torch_bodies import (
    gram,
    graphs,
    locality,
    moments,
    neighbors,
    projection,
    residuals,
    sift,
    subset,
)
from gpuenc.kernels.torch_bodies import lasso as _lasso

orientation_cells = Primitive(sift.orientation_cells, "numba", "triton")
project = Primitive(projection.project, "numba", "triton")
nearest = Primitive(neighbors.nearest, "numba", on_request=["triton"])
sum_residuals = Primitive(residuals.sum_residuals, "numba", "triton")
mixture_moments = Primitive(moments.mixture_moments, "numba", on_request=["triton"])
mixture_densities = Primitive(moments.mixture_densities)
smooth = Primitive(sift.smooth)
densest_subset = Primitive(subset.densest_subset, "numba", "triton")
solve_locally = Primitive(locality.solve_locally, "numba", "triton")
additive_gram = Primitive(gram.additive_gram, "numba", "triton")
lasso = Primitive(_lasso.lasso, "numba")
nearest_within = Primitive(graphs.nearest_within, "numba")
hessian_blocks = Primitive(graphs.hessian_blocks, "numba")
