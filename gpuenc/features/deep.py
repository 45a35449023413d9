"""Local descriptors from a layer of a neural network."""

import os
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from gpuenc.arrays import Device, first_bad_row, send
from gpuenc.chunks import batch_budget
from gpuenc.descriptors import Descriptors, offsets_of
from gpuenc.features.base import LocalFeatures
from gpuenc.features.precision import PRECISIONS
from gpuenc.features.truncated import Truncated, layer_name, truncated
from gpuenc.io.weights import AbsentModule, Source, Weights, fingerprint, open_weights
from gpuenc.parameters import check_choice, check_flags, check_integer

MAX_SIDE = 4096
MAX_SIDES = 16
ASPECTS_PER_DOUBLING = 4  # few distinct shapes make large batches
_ACTIVATIONS = 256  # about how many values a network holds for each pixel

_opening = threading.RLock()


class _Grids(NamedTuple):
    """The descriptors of some pictures at one scale, which all lie at the same positions."""

    members: np.ndarray  # (B,) places in the batch
    values: Tensor  # (B, rows, columns, D)
    y: np.ndarray  # (rows,)
    x: np.ndarray  # (columns,)
    scale: float


class DeepFeatures(LocalFeatures):
    """The columns of a convolutional map, a transformer's patch tokens, or one activation for each window.

    Rows run by size, then window, then y, then x. Their `scales` are the side of a cell or a window, in
    pixels of the picture at its first size. The network runs without gradients, and only as far as `layer`.

    Args:
        backbone: a timm name, a hub repository or a folder of a timm model, or any `nn.Module`, which is
            copied and never changed.
        layer: a submodule's name, or the number of one of timm's feature stages. None takes a timm
            model's last features, or another module's output.
        sizes: describe the picture at each of these sizes, with about size × size pixels. None keeps its own.
        keep_aspect: keep the shape, to within 9%, at each of the `sizes`; or else make the picture square.
        windows: cut squares of these sides from the picture, and average the layer's output over each.
        window_step: pixels between neighbouring windows.
        window_size: enlarge or reduce each window to this side; None keeps its own.
        mean, std: for each of three channels in [0, 1], or for one if the network takes grey. By default
            those that come with the weights, or else ImageNet's.
        precision: "float32", or "float16" or "bfloat16" for mixed precision.
        append_xy: append x − ½ and y − ½. `ImageEncoder` appends them after its PCA.

    Attributes:
        fingerprint_: a digest of the weights. A fitted extractor refuses to run on any others.
    """

    def __init__(
        self,
        backbone: Source = "resnet18.a1_in1k",
        layer: int | str | None = None,
        *,
        sizes: Sequence[int] | None = None,
        keep_aspect: bool = True,
        windows: Sequence[int] | None = None,
        window_step: int = 32,
        window_size: int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        precision: str = "float32",
        append_xy: bool = False,
        device: Device = "auto",
    ) -> None:
        self.backbone = backbone
        self.layer = layer
        self.sizes = sizes
        self.keep_aspect = keep_aspect
        self.windows = windows
        self.window_step = window_step
        self.window_size = window_size
        self.mean = mean
        self.std = std
        self.precision = precision
        self.append_xy = append_xy
        self.device = device

    def check_parameters(self) -> None:
        if not isinstance(self.backbone, str | os.PathLike | nn.Module | AbsentModule) or self.backbone == "":
            raise ValueError(f"backbone must be a timm name, a folder or an nn.Module, not {self.backbone!r}")
        if isinstance(self.layer, bool) or not isinstance(self.layer, str | int | np.integer | None):
            raise ValueError(f"layer must be a name or a whole number, not {self.layer!r}")
        _check_sides("sizes", self.sizes)
        _check_sides("windows", self.windows)
        _check_sides("window_size", None if self.window_size is None else [self.window_size])
        _check_sides("window_step", [self.window_step])
        if (largest := max(_listed(self.windows), default=0)) > max(_listed(self.sizes), default=MAX_SIDE):
            raise ValueError(f"a window of {largest} pixels does not fit in any of sizes={self.sizes}")
        _check_statistics(self.mean, self.std)
        check_choice("precision", self.precision, PRECISIONS)
        check_flags(keep_aspect=self.keep_aspect, append_xy=self.append_xy)

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Get the weights as they are now, and record their fingerprint."""
        self.check_parameters()
        weights = open_weights(self.backbone)
        layer_name(weights.module, self.layer)
        self.fingerprint_ = weights.fingerprint
        self._opened: tuple[Source, Weights, dict[Any, Truncated]] | None = (self.backbone, weights, {})
        return self

    def transform(self, X: Any) -> Descriptors:
        if isinstance(self.backbone, nn.Module) and not hasattr(self, "fingerprint_"):
            return self.__sklearn_clone__().fit().transform(X)  # the module may have been trained meanwhile
        return super().transform(X)

    @property
    def color(self) -> bool:  # type: ignore[override]
        return len(self._statistics()[0]) == 3

    def footprint(self, height: int, width: int) -> int:
        resized = sum(size**2 for size in _listed(self.sizes)) or height * width
        windows = len(_listed(self.windows)) * resized // int(self.window_step) ** 2
        return 6 * height * width + 16 * resized + 4096 * windows

    def describe(self, pixels: Tensor, sizes: np.ndarray) -> Descriptors:
        network, channels = self._network(pixels.device), 3 if self.color else 1
        pictures = [
            flat.view(height, width, channels).permute(2, 0, 1)
            for flat, (height, width) in zip(
                pixels.detach().split(sizes.prod(axis=1).tolist()), sizes, strict=True
            )
        ]
        describe_equal = self._describe_maps if self.windows is None else self._describe_windows
        asked: Sequence[Any] = _listed(self.sizes) or [None]
        grids: list[_Grids] = []
        for size in asked:
            shapes = self._shapes(sizes, size, network)
            for shape in np.unique(shapes, axis=0).tolist():
                equal = np.flatnonzero((shapes == shape).all(axis=1))
                equal = equal[np.lexsort(sizes[equal].T)]  # those of one size are resized together
                for members in _calls(equal, shape, pixels.device):
                    images = self._prepared([pictures[member] for member in members], shape)
                    grids += describe_equal(network, images, members, asked[0] / size if size else 1)
        sets = _gathered(grids, len(sizes), pixels.new_empty(0, network.width))
        if fault := first_bad_row(sets.values):
            raise ValueError(f"the backbone's layer gives {fault[1]}, at precision={self.precision!r}")
        return sets

    def weights(self) -> Weights:
        """The backbone's weights, which must be those of the fit."""
        return self._open()[0]

    def _open(self) -> tuple[Weights, dict[Any, Truncated]]:
        with _opening:
            opened = vars(self).get("_opened")
            if opened is None or opened[0] != self.backbone:
                weights = open_weights(self.backbone)
                if weights.fingerprint != getattr(self, "fingerprint_", weights.fingerprint):
                    raise ValueError(
                        "the backbone's weights differ from those that the model was fitted with; "
                        "give those weights by load(path, backbone=...), or fit again"
                    )
                opened = self._opened = (self.backbone, weights, {})
            return opened[1:]

    def _network(self, device: torch.device) -> Truncated:
        with _opening:
            weights, networks = self._open()
            channels = len(self._statistics()[0])
            if (key := (self.layer, channels, device)) not in networks:
                windows = [int(self.window_size)] if self.window_size else _listed(self.windows)
                sides = _listed(self.sizes) if self.windows is None else windows
                networks[key] = truncated(weights, self.layer, channels, sides, device)
            return networks[key]

    def _statistics(self) -> tuple[Any, Any]:
        return (self.weights().mean, self.weights().std) if self.mean is None else (self.mean, self.std)

    def _shapes(self, sizes: np.ndarray, size: int | None, network: Truncated) -> np.ndarray:
        """(B, 2) heights and widths to which pictures are resized."""
        shapes = sizes if size is None else np.full_like(sizes, size)
        if size is not None and self.keep_aspect:
            steps = np.round(np.log2(sizes[:, :1] / sizes[:, 1:]) * ASPECTS_PER_DOUBLING)
            stretch = (2 ** (steps / ASPECTS_PER_DOUBLING / 2)).clip(1 / 4, 4)
            shapes = np.round(size * stretch ** np.array([1, -1])).astype(np.int64).clip(min=1)
        if self.windows is not None:
            return shapes
        if network.only_side and size not in (None, network.only_side):
            raise ValueError(f"this backbone takes only the size {network.only_side}, not sizes={self.sizes}")
        return _fitting(shapes, network)

    def _prepared(self, pictures: list[Tensor], shape: list[int]) -> Tensor:
        runs = groupby(pictures, lambda picture: picture.shape)
        images = torch.cat([self._resized(torch.stack(list(run)), shape) for _, run in runs]).clamp_(0, 1)
        mean, std = send(np.array(self._statistics(), np.float32), images.device)[..., None, None]
        return images.sub_(mean).div_(std)

    def _resized(self, images: Tensor, shape: list[int]) -> Tensor:
        if list(images.shape[2:]) == shape:
            return images
        with torch.autocast(images.device.type, enabled=False):
            return nn.functional.interpolate(images, shape, mode=self.weights().interpolation, antialias=True)

    def _describe_maps(
        self, network: Truncated, images: Tensor, members: np.ndarray, zoom: float
    ) -> Iterator[_Grids]:
        maps = network(images, self.precision)
        y, x = ((np.arange(cells) + 0.5) / cells for cells in maps.shape[1:3])
        yield _Grids(members, maps, y, x, network.stride * zoom)

    def _describe_windows(
        self, network: Truncated, images: Tensor, members: np.ndarray, zoom: float
    ) -> Iterator[_Grids]:
        step = int(self.window_step)
        for window in _listed(self.windows):
            if window > min(images.shape[2:]):
                continue
            views = images.unfold(2, window, step).unfold(3, window, step).permute(0, 2, 3, 1, 4, 5)
            shape = _fitting(np.full(2, self.window_size or window), network).tolist()
            places = torch.arange(views.shape[:3].numel(), device=images.device)
            activations = []
            for call in _calls(places, shape, images.device):
                rows, columns = views.shape[1:3]
                crops = views[call // (rows * columns), call // columns % rows, call % columns]
                activations.append(network(self._resized(crops, shape), self.precision).mean(dim=(1, 2)))
            y, x = (
                (np.arange(count) * step + window / 2) / side
                for count, side in zip(views.shape[1:3], images.shape[2:], strict=True)
            )
            yield _Grids(members, torch.cat(activations).unflatten(0, views.shape[:3]), y, x, window * zoom)

    def __sklearn_clone__(self) -> Self:
        """Clones share the user's module, which they only read."""
        return type(self)(**self.get_params(deep=False))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_opened": None}
        if vars(self).get("_opened") and isinstance(self.backbone, nn.Module):
            source, weights, _ = vars(self)["_opened"]
            if source is self.backbone and fingerprint(source) != weights.fingerprint:
                state["backbone"] = weights.module  # the user's own has been trained since the fit
        return state


def _listed(sides: Sequence[int] | None) -> list[int]:
    return [] if sides is None else list(map(int, sides))


def _check_sides(name: str, sides: Any) -> None:
    if sides is None:
        return
    if np.ndim(sides) != 1 or not 0 < len(sides) <= MAX_SIDES:
        raise ValueError(
            f"{name} must be a list of 1 to {MAX_SIDES} sides, such as [256, 128], not {sides!r}"
        )
    for side in sides:
        check_integer(name, side)
        if side > MAX_SIDE:
            raise ValueError(f"{name} may be at most {MAX_SIDE}, not {side}")


def _check_statistics(mean: Any, std: Any) -> None:
    if mean is None and std is None:
        return
    if np.shape(mean) == np.shape(std) and np.shape(mean) in ((1,), (3,)):
        both = np.array([mean, std])
        if both.dtype.kind in "iuf" and np.isfinite(both).all() and (both[1] > 0).all():
            return
    raise ValueError(
        f"mean and std must both list 3 numbers, or 1 for grey, with std above 0, not {mean!r} and {std!r}"
    )


def _fitting(sides: np.ndarray, network: Truncated) -> np.ndarray:
    """The nearest sides that the network takes."""
    rounded = (sides + network.multiple // 2) // network.multiple * network.multiple
    return rounded.clip(network.smallest, network.only_side)


def _calls(members: Any, shape: list[int], device: torch.device) -> list[Any]:
    """Share out pictures of one shape among calls of the network, so that its activations stay bounded."""
    count = max(1, batch_budget(device) // (_ACTIVATIONS * shape[0] * shape[1]))
    return [members[start : start + count] for start in range(0, len(members), count)]


def _gathered(grids: list[_Grids], images: int, no_values: Tensor) -> Descriptors:
    """All rows by image, and within an image in the order of `grids`."""
    owners, places = [np.empty(0, np.int64)], [np.empty((0, 3))]
    for members, _, y, x, scale in grids:
        grid = np.stack(np.broadcast_arrays(x, y[:, None], scale), axis=2).reshape(-1, 3)
        owners.append(members.repeat(len(grid)))
        places.append(np.tile(grid, (len(members), 1)))
    owner = np.concatenate(owners)
    order = owner.argsort(kind="stable")
    values = torch.cat([no_values, *(grid.values.flatten(0, 2) for grid in grids)])
    place = send(np.concatenate(places)[order].astype(np.float32), values.device)
    offsets = offsets_of(np.bincount(owner, minlength=images))
    return Descriptors(values.index_select(0, send(order, values.device)), offsets, place[:, :2], place[:, 2])
