"""Pictures of what a model has learned, and the numbers behind them. Only the drawing needs matplotlib."""

from gpuenc.plot.attribution import Explanation, explain
from gpuenc.plot.figures import heat_map, nearest_patches
from gpuenc.plot.patches import Patch, find_patches

__all__ = ["Explanation", "Patch", "explain", "find_patches", "heat_map", "nearest_patches"]
