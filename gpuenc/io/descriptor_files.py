"""Sets of descriptors from files: which array holds them, which way round, and where they lie."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from gpuenc.errors import ItemError
from gpuenc.io.array_files import VECS_TYPES, Arrays, Entry, open_arrays, open_hdf5
from gpuenc.io.items import DescriptorFile, Sides, open_source, suffix_of, system_reason
from gpuenc.io.text import listed

MAX_DESCRIPTORS = 10_000_000
MAX_VALUES = 2**30
SURVEYED_FILES = 64

LAYOUTS = ROWS, COLUMNS = "rows", "columns"
POSITIONS_HELP = "'positions' in [0, 1], or 'keypoints' in pixels with 'image_size'"

_USUAL_KEY = "descriptors"
_OTHER_ARRAYS = ("positions", "keypoints", "image_size", "frames", "scores", "scales")
_LAYOUT_HELP = (
    "set --layout rows if each row is a descriptor, or --layout columns (in Python, read_dataset's layout)"
)
_POSITION_SLACK = 0.01  # detectors and float16 put points a little outside the picture


class UnclearArrayError(ItemError):
    """The file is sound, but the user must say which of its arrays to read."""


@dataclass(frozen=True)
class Rows:
    """One set: (N, D) descriptors, and their (N, 2) positions if they have any."""

    values: np.ndarray
    positions: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


@dataclass(frozen=True)
class Header:
    """What is known of a set before its values are read.

    Attributes:
        layout: where the user, the format or the number of keypoints settles it.
        customary: the layout that most writers of this format use, if there is one.
    """

    shape: tuple[int, int]
    has_positions: bool
    layout: str | None
    customary: str | None = None
    peers: Sides = (None, None)

    def layout_for(self, width: int | None) -> str | None:
        """The layout, given the width that a model takes if there is one yet; None if it is unclear."""
        if self.layout:
            return self.layout
        if self.peers.count(None) == 1:  # sets differ in length, but not in width
            return ROWS if self.peers[0] is None else COLUMNS
        for sides in (self.peers, self.shape):
            if width is not None and sides.count(width) == 1:
                return ROWS if sides[1] == width else COLUMNS
        return COLUMNS if self.customary == COLUMNS and self.shape == (width, width) else None

    def oriented(self, layout: str) -> tuple[int, int]:
        """The number of descriptors and their width."""
        return self.shape if layout == ROWS else self.shape[::-1]


def read_header(item: DescriptorFile) -> Header:
    with _opened(item) as arrays:
        return _inspect(item, arrays)[0]


def read_rows(item: DescriptorFile, width: int) -> Rows:
    """A file's descriptors in their stored type, for a model that takes `width` values.

    Raises:
        ItemError: the file is damaged, unclear, of another width, or past the limits.
    """
    with _opened(item) as arrays:
        header, entry, positions = _inspect(item, arrays)
        if 0 in header.shape:
            return Rows(np.empty((0, width), np.float32), np.empty((0, 2), np.float32))
        layout = header.layout_for(width)
        if layout is None and width in header.shape:
            raise ItemError(str(item), f"a {width} × {width} matrix can be read either way; {_LAYOUT_HELP}")
        if header.oriented(layout or ROWS)[1] != width:
            expected = f"({width}, N)" if layout == COLUMNS else f"(N, {width})"
            raise ItemError(str(item), f"the descriptors have shape {header.shape}, not {expected}")
        matrix = entry.load().reshape(header.shape)
    values = matrix if layout == ROWS else matrix.T
    return Rows(values, positions if positions is not None and len(positions) == len(values) else None)


def list_groups(path: str, key: str | None) -> list[str]:
    """The groups of an HDF5 file that each hold an image's descriptors, as hloc writes them."""
    names: list[str] = []
    with _blamed_on(path), open_source(path) as file, open_hdf5(file) as root:
        root.visit(names.append)
    ending = f"/{key or _USUAL_KEY}"
    return sorted(name.removesuffix(ending) for name in names if name.endswith(ending))


def spread[T](items: Sequence[T]) -> list[T]:
    """The items to survey, evenly spaced."""
    count = min(len(items), SURVEYED_FILES)
    return [items[step * len(items) // count] for step in range(count)]


def shared_sides(headers: Sequence[Header]) -> Sides:
    """The number of rows that over half of the matrices have, if any, and likewise of columns."""
    shapes = [header.shape for header in headers if 0 not in header.shape]
    rows, columns = (Counter(shape[axis] for shape in shapes) for axis in (0, 1))
    return _majority(rows), _majority(columns)


def common_width(headers: Sequence[Header]) -> int:
    """The width of most of these sets, when no model says what it should be."""
    filled = [header for header in headers if 0 not in header.shape]
    if not filled:
        raise ValueError(f"there is nothing to fit on: {len(headers)} sets were looked at, and all are empty")
    widths = [header.oriented(layout)[1] for header in filled if (layout := header.layout_for(None))]
    if widths:
        return Counter(widths).most_common(1)[0][0]
    if len(sides := [side for side in shared_sides(filled) if side is not None]) == 1:
        return sides[0]
    # The shapes say nothing. Custom decides only where it also gives more descriptors than values in each.
    shape = Counter(header.shape for header in filled).most_common(1)[0][0]
    header = next(header for header in filled if header.shape == shape)
    count, width = header.oriented(header.customary or ROWS)
    if header.customary is None or count <= width:
        raise ValueError(f"matrices of {shape[0]} × {shape[1]} can be read either way; {_LAYOUT_HELP}")
    other = COLUMNS if header.customary == ROWS else ROWS
    warnings.warn(
        f"matrices of {shape[0]} × {shape[1]} are read as {count} descriptors of {width} values; "
        f"for the reverse, set --layout {other}",
        stacklevel=2,
    )
    return width


def _majority(counts: Counter[int]) -> int | None:
    return next((side for side, count in counts.items() if 2 * count > counts.total()), None)


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except (ItemError, ImportError):
        raise
    except Exception as error:  # each format's library raises many types on damaged files
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ItemError(name, system_reason(error) or f"the descriptors cannot be read: {cause}") from error


@contextmanager
def _opened(item: DescriptorFile) -> Iterator[Arrays]:
    with _blamed_on(str(item)), open_arrays(item.source, item.group) as arrays:
        yield arrays


def _inspect(item: DescriptorFile, arrays: Arrays) -> tuple[Header, Entry, np.ndarray | None]:
    name = _chosen(item, arrays)
    entry, suffix = arrays[name], suffix_of(item.source)
    shape = _matrix_shape(entry.shape)
    if shape is None:
        raise ItemError(str(item), f"a file holds one set as a matrix, but this has shape {entry.shape}")
    if max(shape) > MAX_DESCRIPTORS or math.prod(shape) > MAX_VALUES:
        raise ItemError(
            str(item),
            f"its shape {shape} is past the limit of {MAX_DESCRIPTORS:,} descriptors, "
            f"or {MAX_VALUES:,} values, in a set",
        )
    folder = name[: name.rfind("/") + 1]
    beside = {other: arrays[folder + other] for other in _OTHER_ARRAYS if folder + other in arrays}
    points, positions = _positions(beside, shape)
    layout = ROWS if suffix in VECS_TYPES else item.layout
    if layout is None and points is not None and shape[0] != shape[1]:
        layout = ROWS if shape[0] == points else COLUMNS
    customary = COLUMNS if item.group else None if suffix == ".mat" else ROWS
    return Header(shape, positions is not None, layout, customary, item.peers), entry, positions


def _chosen(item: DescriptorFile, arrays: Arrays) -> str:
    """The name of the array that holds the descriptors."""
    if "" in arrays:
        return ""
    if (name := item.key or _USUAL_KEY) in arrays:
        return name
    if item.key and arrays:
        raise UnclearArrayError(str(item), f"--key {item.key} is none of its arrays: {listed(list(arrays))}")
    matrices = {
        name: shape
        for name, entry in arrays.items()
        if (shape := _matrix_shape(entry.shape)) and name.rpartition("/")[2] not in _OTHER_ARRAYS
    }
    # MATLAB stores numbers and vectors as matrices too.
    names = [name for name, shape in matrices.items() if 1 not in shape] or list(matrices) or list(arrays)
    if len(names) > 1:
        raise UnclearArrayError(
            str(item),
            f"several arrays could be the descriptors: {listed(names)}; "
            "set --key to one (in Python, read_dataset's key)",
        )
    if not names:
        raise ItemError(str(item), "it holds no array of real numbers; objects are never unpickled")
    return names[0]


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The shape without the axes of a batch of one. A detector that found nothing often saves `[]`."""
    if shape == (0,):
        return 0, 0
    return (int(shape[-2]), int(shape[-1])) if len(shape) >= 2 and set(shape[:-2]) <= {1} else None


def _positions(arrays: Arrays, shape: tuple[int, int]) -> tuple[int | None, np.ndarray | None]:
    """The number of stored points that go with a matrix of `shape`, and their x and y in [0, 1] if known."""
    name = "positions" if "positions" in arrays else "keypoints"
    stored = _matrix_shape(arrays[name].shape) if name in arrays else None
    if stored is None or 2 not in stored or (count := stored[stored[1] != 2]) not in shape:
        return None, None
    points = arrays[name].load().reshape(stored).astype(np.float32)
    points = points if stored[1] == 2 else points.T
    if name == "keypoints":
        if "image_size" not in arrays or math.prod(arrays["image_size"].shape) != 2:
            return count, None
        with np.errstate(all="ignore"):
            points = (points + 0.5) / arrays["image_size"].load().ravel().astype(np.float32)
    inside = (np.abs(points - 0.5) <= 0.5 + _POSITION_SLACK).all()
    return count, points.clip(0, 1) if inside else None
