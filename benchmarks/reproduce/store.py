"""Finished work on disk, under a digest of everything that it depends on."""

import hashlib
import json
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

import gpuenc as ge
from gpuenc.io.atomic import replacing
from gpuenc.io.schema import describe

Record = dict[str, Any]


def key_of(*settings: Any) -> str:
    """An estimator counts with all its parameters, so a changed default changes the key too."""
    text = json.dumps([ge.__version__, settings], default=_plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    return vars(value) if is_dataclass(value) else describe(value, {})


class Store:
    """Records of arrays and numbers. Each is one file, which appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, key: str) -> Record | None:
        if not self._path(key).exists():
            return None
        with np.load(self._path(key)) as file:
            return {name: file[name][()] for name in file}

    def put(self, key: str, record: Record) -> Record:
        with replacing(self._path(key)) as (file,):
            np.savez(file, **record)
        return record

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.npz"
