"""A network that runs only as far as one layer, and gives that layer's output as a map."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from gpuenc.features.precision import at_precision
from gpuenc.io.weights import Weights

PROBE_SIDE = 224  # every usual patch size divides it
_MIN_PACKED = 2**17  # weights of a convolution; fewer are quickly reordered


class _Reached(BaseException):
    """Carries a layer's output out of the forward pass. The hook keeps no state, so threads can share it."""


class _Unfit(ValueError):
    """The network does not take pictures of this size."""


class Truncated:
    """Takes over `module`, and finds out on blank pictures how to read the layer and what sizes fit.

    Attributes:
        width: values in a descriptor.
        stride: pixels for each cell of the map.
        multiple: what must divide a picture's sides: a transformer's patch size, or 1.
        smallest: the least side that is known to fit.
        only_side: the side of the one square that fits, or None if the size is free.
    """

    def __init__(
        self,
        module: nn.Module,
        layer: int | str | None,
        channels: int,
        sides: Iterable[int],
        device: torch.device,
        layout: torch.memory_format,
    ) -> None:
        self._layer, self._channels, self._device = layer_name(module, layer), channels, device
        self._layout = layout
        self._forward = module if self._layer else getattr(module, "forward_features", module)
        if self._layer:
            module.get_submodule(self._layer).register_forward_hook(_stop)
        if device.type == "cpu" and _prefers_onednn():
            for part in module.modules():
                if type(part) is nn.Linear:
                    vars(part)["forward"] = partial(_linear_by_onednn, part)
                elif type(part) is nn.Conv2d and layout == torch.channels_last and _worth_packing(part):
                    vars(part).setdefault("forward", _PackedConvolution(part))

        side, shape = self._first_fit([PROBE_SIDE, *_declared_sides(module), *sides])
        self._read_layout(side, shape)
        try:
            smaller = (self.multiple * 2**step for step in range(side.bit_length()))
            self.smallest = self._first_fit([less for less in smaller if less < side] or [2 * side])[0]
            self.only_side = None
        except _Unfit:
            self.smallest = self.only_side = side

    def __call__(self, pictures: Tensor, precision: str) -> Tensor:
        """(B, channels, H, W) normalised pictures to (B, rows, columns, width) float32 maps."""
        output = self._run(pictures, precision).float()
        if output.ndim == 2:
            return output[:, None, None]
        if output.ndim == 4:
            return output if self._channels_last else output.permute(0, 2, 3, 1)
        grid = [side // self.multiple for side in pictures.shape[2:]]
        if output.shape[1] != self._prefix + math.prod(grid):
            raise ValueError(
                f"the layer's {output.shape[1]} tokens do not form a grid of {grid[0]} × {grid[1]}"
            )
        return output[:, self._prefix :].unflatten(1, grid)

    def _run(self, pictures: Tensor, precision: str) -> Tensor:
        try:
            with torch.no_grad(), at_precision(precision, pictures.device):
                output = self._forward(pictures.contiguous(memory_format=self._layout))
        except _Reached as reached:
            output = reached.args[0]
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, RuntimeError, ValueError) as error:
            size = " × ".join(map(str, pictures.shape[1:]))
            raise _Unfit(
                f"the backbone fails on a picture of {size}; set `sizes` to a square that it takes, "
                f"or give one `mean` and one `std` if it takes grey: {error}"
            ) from error
        else:
            if self._layer:
                raise ValueError(f"the backbone never calls its layer {self._layer!r}; name one inside it")
        if isinstance(output, Mapping | tuple | list):
            output = next(iter(output.values() if isinstance(output, Mapping) else output), None)
        if not (isinstance(output, Tensor) and 2 <= output.ndim <= 4 and len(output) == len(pictures)):
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(f"the layer must give a map, tokens or a vector for each picture, not {found}")
        return output

    def _first_fit(self, sides: list[int]) -> tuple[int, torch.Size]:
        """The first of these squares that the network takes, and the shape that the layer then gives."""
        errors = []
        for side in sides:
            blank = torch.zeros(1, self._channels, side, side, dtype=torch.float32, device=self._device)
            try:
                return side, self._run(blank, "float32").shape
            except _Unfit as error:
                errors.append(error)
        raise errors[-1]

    def _read_layout(self, side: int, shape: torch.Size) -> None:
        """A square picture gives a square map, or a square number of patch tokens after a few others."""
        self.multiple, self.width, cells = 1, shape[-1], 1
        if len(shape) == 4:
            self._channels_last = shape[1] == shape[2] != shape[3]
            self.width, cells = shape[3 if self._channels_last else 1], shape[2]
        elif len(shape) == 3:
            cells = math.isqrt(shape[1])
            self._prefix, self.multiple = shape[1] - cells**2, max(1, side // cells)
        self.stride = side / cells


def truncated(
    weights: Weights, layer: int | str | None, channels: int, sides: list[int], device: torch.device
) -> Truncated:
    """Channels-last is the faster layout, but a network that flattens its maps by `view` fails in it."""

    def laid_out(layout: torch.memory_format) -> Truncated:
        return Truncated(weights.on(device, layout), layer, channels, sides, device, layout)

    try:
        return laid_out(torch.channels_last)
    except _Unfit:
        return laid_out(torch.contiguous_format)


def layer_name(module: nn.Module, layer: int | str | None) -> str | None:
    """The name of the submodule that `layer` stands for. A number counts timm's feature stages."""
    if layer is None:
        return None
    stages = [stage["module"] for stage in getattr(module, "feature_info", None) or []]
    names = [name for name, _ in module.named_modules(remove_duplicate=False) if name]
    numbered = isinstance(layer, Integral) and -len(stages) <= int(layer) < len(stages)
    name = stages[int(layer)] if numbered else str(layer)
    if name not in names:
        numbers = ", ".join(f"{number} ({stage})" for number, stage in enumerate(stages))
        # The outer layers, and those beside the one that was asked for: all would fill pages.
        near = [n for n in names if n.count(".") < 2 or name.startswith(n.rpartition(".")[0] + ".")]
        raise ValueError(
            f"the backbone has no layer {layer!r}. "
            + (f"Its numbered stages are {numbers}. " if stages else "")
            + f"Its layers are {', '.join(near) or 'unnamed: use layer=None'}"
            + (", and those inside them" if len(near) < len(names) else "")
        )
    return name


def _declared_sides(module: nn.Module) -> list[int]:
    """The input size that timm's and torchvision's networks state."""
    sides = [
        getattr(module, "pretrained_cfg", {}).get("input_size", [None])[-1],
        getattr(module, "image_size", None),
    ]
    return [side for side in sides if isinstance(side, int)]


def _stop(layer: nn.Module, inputs: Any, output: Any) -> None:
    raise _Reached(output)


def _prefers_onednn() -> bool:
    """torch's own product is MKL's, which leaves AMD's AVX-512 unused. Without AVX-512 it is the faster."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _linear_by_onednn(layer: nn.Linear, input: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or input.ndim < 2:
        return nn.functional.linear(input, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise(input.contiguous(), layer.weight, layer.bias, "none", [], "")


def _worth_packing(layer: nn.Conv2d) -> bool:
    """A weight that is not a parameter is made anew for each call, as by `weight_norm` or pruning."""
    plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    large = layer.kernel_size != (1, 1) and layer.weight.numel() >= _MIN_PACKED
    return plain and large and isinstance(layer.weight, nn.Parameter)


def _geometry_of(layer: nn.Conv2d) -> tuple[Any, ...]:
    return layer.padding, layer.stride, layer.dilation, layer.groups


class _PackedConvolution:
    """Keeps the weights in oneDNN's order. torch reorders them in each call: half a small picture's time."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self._layer, self._source, self._geometry = layer, layer.weight, _geometry_of(layer)

    @cached_property
    def _weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(self._source, *self._geometry)

    def __call__(self, input: Tensor) -> Tensor:
        changed = self._layer.weight is not self._source or _geometry_of(self._layer) != self._geometry
        if changed or torch.is_autocast_enabled("cpu") or input.ndim != 4:
            return nn.Conv2d.forward(self._layer, input)
        convolve = torch.ops.mkldnn._convolution_pointwise
        return convolve(input, self._weight, self._layer.bias, *self._geometry, "none", [], "")
