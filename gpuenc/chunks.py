"""Working through many rows in bounded memory, with repeatable sums."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor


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


def within_free_memory(limit: int, device: torch.device) -> int:
    """A batch's budget, cut to half of what a shared GPU has left, but not below a sixteenth."""
    if device.type != "cuda":
        return limit
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    return max(limit // 16, min(limit, free // 8))


def batches[T](items: Iterable[T], cost: Callable[[T], int], limit: int) -> Iterator[list[T]]:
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


def tapered[T](groups: Iterable[list[T]], total: int, workers: int) -> Iterator[list[T]]:
    """Cut the last groups of `total` items ever smaller, so that the workers end together."""
    for group in groups:
        while group:
            size = max(1, total // (2 * workers))
            part, group = group[:size], group[size:]
            total -= len(part)
            yield part


class Halving[T, R]:
    """Works on batches. When one runs out of GPU memory, it and all later ones are cut to half its cost."""

    def __init__(self, work: Callable[[list[T]], R], cost: Callable[[T], int], limit: int) -> None:
        self._work, self._cost = work, cost
        self._limit = self._budget = limit
        self._largest_done = 0

    def __call__(self, batch: list[T]) -> Iterator[tuple[list[T], R | None]]:
        """The parts of `batch` in order, with their results. A lone item that does not fit has None."""
        while batch:
            part = next(batches(batch, self._cost, self._limit))
            costs = list(map(self._cost, part))
            try:
                result: R | None = self._work(part)
                self._largest_done = max(self._largest_done, *costs)
            except torch.OutOfMemoryError:
                if len(part) > 1:
                    self._limit = (sum(costs) + 1) // 2
                    continue
                result = None
            yield part, result
            batch = batch[len(part) :]

    def should_fit(self, item: T) -> bool:
        """Whether such an item has fitted before, or is ordinary if none has been done yet."""
        return self._cost(item) <= (self._largest_done or self._budget)
