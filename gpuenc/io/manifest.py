"""What a folder of shards is to hold. It is written once, so that any number of processes can rely on it."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from gpuenc.io.matrix import DTYPES

FORMAT = 1
MANIFEST = "manifest.json"

_MAX_BYTES = 2**16
_IDS_AT_ONCE = 4096


@dataclass(frozen=True)
class Manifest:
    """Shard n covers the items from n * shard_size on.

    Attributes:
        model, ids: fingerprints of the model's file and of the list of ids.
        reading: the options that were given for reading the items, by name.
    """

    model: str
    ids: str
    items: int
    shard_size: int
    dtype: str
    reading: dict[str, str]

    @property
    def shards(self) -> int:
        return -(-self.items // self.shard_size)

    def places(self, shard: int) -> range:
        return range(self.items)[shard * self.shard_size : (shard + 1) * self.shard_size]

    @cached_property
    def checksum(self) -> str:
        """Guards the manifest against damage. Each shard repeats it, and so cannot pass for another run's."""
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()

    def as_json(self) -> bytes:
        fields = {"format": FORMAT, **asdict(self), "checksum": self.checksum}
        return json.dumps(fields, indent=2).encode() + b"\n"

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES)
        damaged = ValueError(f"{path} is damaged, or was not written by gpuenc")
        try:
            fields = dict(json.loads(text))
            version, checksum = fields.pop("format"), fields.pop("checksum", None)
            manifest = None if version > FORMAT else cls(**fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise damaged from error
        if manifest is None:
            raise ValueError(f"{path} has format {version}, and this gpuenc reads {FORMAT}; upgrade gpuenc")
        if manifest.checksum != checksum or manifest.dtype not in DTYPES:
            raise damaged
        return manifest


def file_fingerprint(path: str | os.PathLike[str]) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def ids_fingerprint(ids: Sequence[str]) -> str:
    """The SHA-256 of the ids, with a zero byte after each."""
    digest = hashlib.sha256()
    for start in range(0, len(ids), _IDS_AT_ONCE):
        digest.update("\0".join([*ids[start : start + _IDS_AT_ONCE], ""]).encode("utf-8", "surrogatepass"))
    return digest.hexdigest()
