"""The primitives that every method is built from, and the only code that knows about back ends.

Each is defined and documented by its torch body. Tensor arguments are contiguous, finite, and share
one device and one floating-point type.
"""

from gpuenc.kernels import pieces
from gpuenc.kernels.backends import Primitive
from gpuenc.kernels.torch_bodies import (
    clusters,
    components,
    gram,
    graphs,
    locality,
    matching,
    moments,
    neighbors,
    projection,
    regions,
    residuals,
    scatter,
    sift,
    subset,
)
from gpuenc.kernels.torch_bodies import lasso as _lasso

orientation_cells = Primitive(sift.orientation_cells, "numba", "triton", constant=[1])
project = Primitive(projection.project, "numba", "triton", pieces=pieces.by_rows, float64_in=["numba"])
scatter_about = Primitive(scatter.scatter_about, "numba", float64_in=["numba"], traced=True)
nearest = Primitive(neighbors.nearest, "numba", on_request=["triton"], float64_in=["numba"])
sum_residuals = Primitive(
    residuals.sum_residuals, "numba", "triton", pieces=pieces.sum_residuals, float64_in=["numba"]
)
sum_clusters = Primitive(
    clusters.sum_clusters, "numba", on_request=["triton"], constant=[1, 2], float64_in=["numba"]
)
mixture_moments = Primitive(
    moments.mixture_moments,
    "numba",
    on_request=["triton"],
    pieces=pieces.mixture_moments,
    constant=[2],
    backward_in=["numba"],
    float64_in=["numba"],
)
mixture_densities = Primitive(moments.mixture_densities, pieces=pieces.by_rows)
likeliest = Primitive(components.likeliest, "numba", float64_in=["numba"])
smooth = Primitive(sift.smooth)
unit_regions = Primitive(
    regions.unit_regions, "numba", on_request=["triton"], float64_in=["numba"], traced=True
)
densest_subset = Primitive(subset.densest_subset, "numba", "triton")
solve_locally = Primitive(locality.solve_locally, "numba", "triton", pieces=pieces.solve_locally)
additive_gram = Primitive(gram.additive_gram, "numba", "triton", pieces=pieces.additive_gram)
match_rows = Primitive(matching.match_rows, "numba", traced=True)
lasso = Primitive(_lasso.lasso, "numba", on_request=["triton"], constant=[1, 2])
nearest_within = Primitive(graphs.nearest_within, "numba")
hessian_blocks = Primitive(graphs.hessian_blocks, "numba", constant=[0])
