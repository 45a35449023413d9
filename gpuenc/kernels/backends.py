"""The choice between a primitive's torch, Numba and Triton bodies."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpuenc.kernels import shapes
from gpuenc.kernels.gradients import Gradient
from gpuenc.kernels.layout import Segments, SiftFrames, SiftScale
from gpuenc.kernels.pieces import Piece, whole
from gpuenc.operators import PLAIN_FORMS, Form, Operator
from gpuenc.parameters import check_choice

BACKENDS = ("torch", "numba", "triton")
PRIMITIVES: list["Primitive"] = []
_requested: ContextVar[str | None] = ContextVar("backend", default=None)

_FORMS = {
    **PLAIN_FORMS,
    Segments: Form(("Tensor", "Tensor?"), tuple, Segments),
    np.ndarray: Form(("float[]",), lambda taps: (taps.tolist(),), np.array),
    SiftFrames: Form(
        ("int[]", "int[]", "int[]", "int[]", "float[]"),
        lambda frames: (frames.sizes.ravel().tolist(), *zip(*frames.scales, strict=True)),
        lambda sizes, *fields: SiftFrames(np.array(sizes, int).reshape(-1, 2), (*map(SiftScale, *fields),)),
    ),
}


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every primitive on "torch", "numba" or "triton" within the block, whatever GPUENC_BACKEND says.

    A back end that cannot run on this machine is an error. The torch body still serves most
    backward passes, and any primitive that lacks the body asked for, or lacks it in float64.
    """
    check_choice("the back end", name, BACKENDS)
    devices = [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]
    if not any(_runs_on(name, device) for device in devices):
        raise _cannot_run(name, "on this machine")
    token = _requested.set(name)
    try:
        yield
    finally:
        _requested.reset(token)


def describe(device: torch.device) -> dict[str, str]:
    """The body that each primitive uses for float32 data on `device`."""
    return {primitive.name: primitive.backend_on(device) for primitive in PRIMITIVES}


class Primitive[**P, R]:
    """A torch body, which defines the result, with the back ends that have another.

    `defaults` are those measured to be faster on their device; the rest run only `on_request`. Only those in
    `float64_in` take that type.
    Another body has the same module name, function name and signature, in `<backend>_bodies`. It is
    imported on first use. The first argument is the tensor whose device and type decide.

    It is also the operator `torch.ops.gpuenc.<name>`, with the function of that name in `shapes.py`.
    Its backward pass takes the torch body in `pieces`, and leaves out the results that are `constant`.
    A back end in `backward_in` has its own: `<name>_gradients` in `<module>_gradients.py`.
    One that is `traced` has no operator: autograd and the compiler see its torch body, which they can fuse.
    """

    def __init__(
        self,
        torch_body: Callable[P, R],
        *defaults: str,
        on_request: Sequence[str] = (),
        pieces: Callable[..., Iterable[Piece]] = whole,
        constant: Sequence[int] = (),
        backward_in: Sequence[str] = (),
        float64_in: Sequence[str] = (),
        traced: bool = False,
    ) -> None:
        self.name, self.__doc__ = torch_body.__name__, torch_body.__doc__
        self.module = torch_body.__module__.rpartition(".")[2]
        self.defaults = (*defaults, "torch")
        self.backends = (*self.defaults, *on_request)
        self.torch_body, self.backward_in, self.traced = torch_body, backward_in, traced
        self.float64_in = float64_in
        if not traced:
            best_body: Callable[..., R] = wraps(torch_body)(partial(self._run))
            self.operator = Operator(best_body, lambda *args: getattr(shapes, self.name)(*args), _FORMS)
            Gradient(self.operator, torch_body, pieces, constant, self._backward_body)
        PRIMITIVES.append(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        tensors = (argument for argument in (*args, *kwargs.values()) if isinstance(argument, Tensor))
        if is_compiling() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return (self.torch_body if self.traced else self.operator.dispatch)(*args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> R:
        data = args[0]
        backend = self._backend_for(data)
        if backend == "triton" and data.is_cuda and data.get_device() != torch.cuda.current_device():
            with torch.cuda.device(data.device):  # Triton launches on the current device, not the data's
                return self.body(backend)(*args, **kwargs)
        return self.body(backend)(*args, **kwargs)

    def _backward_body(self, data: Tensor) -> Callable[..., dict[str, Tensor]] | None:
        if data.dtype == torch.float64 or (backend := self._backend_for(data)) not in self.backward_in:
            return None
        module = import_module(f"gpuenc.kernels.{backend}_bodies.{self.module}_gradients")
        return getattr(module, f"{self.name}_gradients")

    def _backend_for(self, data: Tensor) -> str:
        backend = self.backend_on(data.device) if data.numel() else "torch"
        return backend if data.dtype != torch.float64 or backend in self.float64_in else "torch"

    def backend_on(self, device: torch.device) -> str:
        backend = _requested.get() or os.environ.get("GPUENC_BACKEND")
        if backend:
            check_choice("GPUENC_BACKEND", backend, BACKENDS)
            if _runs_on(backend, device):
                return backend if backend in self.backends else "torch"
            if backend in self.backends:  # a search, which has no Triton body, runs on the host in any case
                raise _cannot_run(backend, f"on device '{device}'")
        return next(name for name in self.defaults if _runs_on(name, device))

    def body(self, backend: str) -> Callable[..., Any]:
        return getattr(_import(f"gpuenc.kernels.{backend}_bodies.{self.module}"), self.name)


_import = cache(import_module)


@cache
def _runs_on(backend: str, device: torch.device) -> bool:
    if backend == "torch":
        return True
    if find_spec(backend) is None:
        return False
    if backend == "numba":
        return device.type == "cpu"
    if device.type == "cuda":
        return torch.version.cuda is not None and torch.cuda.get_device_capability(device) >= (8, 0)
    return os.environ.get("TRITON_INTERPRET") == "1"


def _cannot_run(backend: str, where: str) -> RuntimeError:
    needs = {"numba": "data on the CPU", "triton": "data on an NVIDIA GPU of compute capability 8.0 or more"}
    return RuntimeError(
        f"the {backend} back end cannot run {where}: it needs {backend}, and {needs[backend]}"
    )
