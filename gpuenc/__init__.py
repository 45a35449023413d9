"""Encode images, or sets of local descriptors, as fixed-length vectors on a GPU or a CPU."""

import lazy_loader

__version__ = "0.3.0"

# The names in __init__.pyi load on first use, so that `gpuenc --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
