"""Running a network at a stated precision, whatever the caller has set."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

_lock = threading.Lock()
_users: Counter[str] = Counter()
_callers_settings: dict[str, list[tuple[Any, str]]] = {}


@contextmanager
def at_precision(precision: str, device: torch.device) -> Iterator[None]:
    half = None if precision == "float32" else PRECISIONS[precision]
    with _without_tf32(device.type), torch.autocast(device.type, half, enabled=half is not None):
        yield


@contextmanager
def _without_tf32(kind: str) -> Iterator[None]:
    """torch's switches are process-wide, so the first thread in sets them and the last one out restores."""
    backends: Any = torch.backends
    with _lock:
        if _users[kind] == 0:
            cuda, cpu = (
                (backends.cuda.matmul, backends.cudnn.conv),
                (backends.mkldnn.matmul, backends.mkldnn.conv),
            )
            settings = [(switch, switch.fp32_precision) for switch in (cuda if kind == "cuda" else cpu)]
            _callers_settings[kind] = [pair for pair in settings if pair[1] not in ("none", "ieee")]
            for switch, _ in _callers_settings[kind]:
                switch.fp32_precision = "ieee"
        _users[kind] += 1
    try:
        yield
    finally:
        with _lock:
            _users[kind] -= 1
            if _users[kind] == 0:
                for switch, setting in _callers_settings.pop(kind):
                    switch.fp32_precision = "none"  # a setting that was inherited stays inherited
                    if switch.fp32_precision != setting:
                        switch.fp32_precision = setting
