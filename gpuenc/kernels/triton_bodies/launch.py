"""Launching a kernel in a third of Triton's time, which is longer than many of the kernels run."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

import triton
from torch import Tensor

MAX_VARIANTS = 256  # remembered for one kernel; Triton's own cache holds the code


class Kernel:
    """`triton.jit` for a function that the host launches.

    It goes straight to the code that was compiled for the same types, alignments and numbers.
    The integers that are named as `varying` are not compiled in, nor is the alignment of `unaligned` tensors.
    """

    def __init__(
        self, function: Callable[..., None], varying: Sequence[str], unaligned: Sequence[str]
    ) -> None:
        self.jitted = triton.jit(
            function, do_not_specialize=varying, do_not_specialize_on_alignment=unaligned
        )
        self.names = list(signature(function).parameters)
        self.varies = [name in varying for name in self.names]
        self.variants: dict[tuple[Any, ...], Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        values = [*arguments, *(named[name] for name in self.names[len(arguments) :])]
        traits: list[Any] = [item for item in named.items() if item[0] not in self.names]
        for place, value in enumerate(values):
            if isinstance(value, Tensor):
                values[place] = address = value.data_ptr()
                traits.append((value.get_device(), value.dtype, address % 16 == 0))
            else:
                traits.append(value < 2**31 if self.varies[place] else (type(value), value))
        if compiled := self.variants.get(key := tuple(traits)):
            compiled[(*grid, 1, 1)[:3]](*values)
            return
        if len(self.variants) >= MAX_VARIANTS:
            self.variants.clear()
        self.variants[key] = self.jitted[grid](*arguments, **named)  # None in the interpreter


def kernel(*varying: str, unaligned: Sequence[str] = ()) -> Callable[[Callable[..., None]], Kernel]:
    return partial(Kernel, varying=varying, unaligned=unaligned)
