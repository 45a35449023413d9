"""What a comparison consists of. These classes hold settings and unfitted estimators, and do no work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Source:
    """Descriptors of the pictures, reduced by a PCA that is fitted on `n_samples` of them."""

    features: Any
    pca: int | None = None
    max_side: int = 300
    n_samples: int = 256_000


@dataclass(frozen=True)
class Encoding:
    """`encoder` works with whatever `codebook` learns, so that several encoders share one fit."""

    source: Source
    codebook: Any
    encoder: Any


@dataclass(frozen=True)
class Normalization:
    """Improves the first `regions` of plain Fisher vectors, so that one encoding serves several rows."""

    regions: int
    power: float = 0.5
    unit_length: bool = True


@dataclass(frozen=True)
class Method:
    """A table's row. An `encoding` of None stands for a data set's finished vectors."""

    title: str
    encoding: Encoding | None
    classifier: Any
    normalization: Normalization | None = None
    reduce: int | None = None
    published: str = "not available"


@dataclass(frozen=True)
class Protocol:
    """A table's column. `data` is a folder of classes, or a .npz file of `features` and `labels`."""

    title: str
    data: str
    train_per_class: int


@dataclass(frozen=True)
class Table:
    name: str
    protocols: Sequence[Protocol]
    methods: Sequence[Method]
    classifier_times: bool = False

    def codebook_per_class(self, data: str) -> int:
        """The size of the split whose training images the codebooks of a data set are fitted on."""
        return max(protocol.train_per_class for protocol in self.protocols if protocol.data == data)
