"""Working through many rows in bounded memory, with repeatable sums."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def budget(device: torch.device) -> int:
    """Values in one temporary: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return 2**25 if device.type == "cuda" else 2**20


def chunks(count: int, values_each: int, device: torch.device) -> list[slice]:
    """Cut `count` items, each of which needs `values_each` temporary values, into slices within budget."""
    size = max(1, budget(device) // values_each)
    return [slice(start, start + size) for start in range(0, count, size)]


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """`total[index] += rows` with repeated indices, by the operation that adds in a fixed order there."""
    if total.is_cuda:
        total.index_put_((index,), rows, accumulate=True)
    else:
        total.index_add_(0, index, rows)


def batch_budget(device: torch.device) -> int:
    """Float32 values that one batch of images may take in all."""
    if device.type == "cuda":
        return min(2**30, torch.cuda.get_device_properties(device).total_memory // 16)
    return 2**25 * torch.get_num_threads()


def batches(items: Iterable[T], cost: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Group consecutive items, so that only a lone item can cost more than `limit`."""
    batch: list[T] = []
    spent = 0
    for item in items:
        price = cost(item)
        if batch and spent + price > limit:
            yield batch
            batch, spent = [], 0
        batch.append(item)
        spent += price
    if batch:
        yield batch
