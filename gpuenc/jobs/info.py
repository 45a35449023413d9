"""What is installed, and what will run."""

import platform
from importlib import metadata

import torch

import gpuenc
from gpuenc.arrays import Device, resolve_device
from gpuenc.kernels import backends

_PACKAGES = (
    "torch",
    "numpy",
    "numba",
    "triton",
    "kornia",
    "faiss-cpu",
    "faiss-gpu",
    "scikit-learn",
    "pillow",
)


def info(device: Device) -> dict[str, dict[str, str]]:
    """Versions, the device, and the body in use for each primitive, as titled tables."""
    chosen = resolve_device(device)
    versions = {"gpuenc": gpuenc.__version__, "python": platform.python_version()}
    return {
        "Versions": versions | {name: _version(name) for name in _PACKAGES},
        "Device": {
            "device": device_name(chosen),
            "GPUs": str(torch.cuda.device_count()),
            "CPU threads": str(torch.get_num_threads()),
        },
        "Primitives": backends.describe(chosen),
    }


def device_name(device: Device) -> str:
    chosen = resolve_device(device)
    return f"{chosen} ({torch.cuda.get_device_name(chosen)})" if chosen.type == "cuda" else str(chosen)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
