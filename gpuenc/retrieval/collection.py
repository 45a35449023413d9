"""Search by cosine: exact, or among a shortlist that compressed codes pick."""

import os
from typing import Any, NamedTuple

import numpy as np

from gpuenc.parameters import check_integer
from gpuenc.pipeline import Progress
from gpuenc.retrieval.codes import Codes
from gpuenc.retrieval.rows import UnitRows

QUERY_VALUES = 2**26  # the queries that share one pass over the collection
MIN_SHORTLIST, SHORTLIST_PER_MATCH = 200, 20


class Matches(NamedTuple):
    """For each query, the ids and the cosines of its matches, best first."""

    ids: list[list[Any]]
    scores: np.ndarray


class Collection:
    """Vectors to search. Those on disk stay there, and are read a block at a time."""

    def __init__(self, vectors: Any) -> None:
        self._rows = UnitRows(vectors)
        self._codes: Codes | None = None
        self.count, self.width = self._rows.count, self._rows.width
        if self.count == 0:
            raise ValueError("there are no vectors to search")

    def compress(self, index: str | os.PathLike[str], *, progress: Progress = None) -> "Collection":
        """From now on, search through the codes in the file `index`, built if missing or out of date."""
        self._codes = Codes(self._rows, index, progress)
        return self

    def search(
        self, queries: Any, top: int = 10, *, shortlist: int | None = None, progress: Progress = None
    ) -> Matches:
        """The `top` vectors with the largest cosines to each row of `queries`, or all if there are fewer.

        A zero vector scores 0. After `compress`, only the `shortlist` vectors with the nearest codes are
        read and scored: 20 × `top` by default, and at least 200.
        """
        check_integer("top", top)
        if shortlist is not None:
            check_integer("shortlist", shortlist, minimum=top)
        asked = UnitRows(queries, "query")
        self.check_width(asked.width)
        top = min(int(top), self.count)
        size = min(int(shortlist or max(MIN_SHORTLIST, SHORTLIST_PER_MATCH * top)), self.count)
        scores, places = np.empty((asked.count, top), np.float32), np.empty((asked.count, top), np.int64)
        pairs = 0

        def advance(compared: int) -> None:
            nonlocal pairs
            pairs += compared
            if progress is not None:
                progress(pairs, asked.count * self.count)

        for part, block in asked.blocks(values=QUERY_VALUES * self.width // (self.width + 3 * size)):
            if self._codes is None or size >= len(self._codes):
                scores[part], places[part] = self._rows.best(block, top, None, advance)
                continue
            for place, query, rows in zip(part, block, self._codes.shortlists(block, size), strict=True):
                among = np.sort(rows[rows >= 0])  # faiss pads a list that it could not fill
                scores[place], places[place] = self._rows.best(
                    query[None], top, among if len(among) >= top else None, lambda _: None
                )
                advance(self.count)
        return Matches([[self._rows.ids[place] for place in row] for row in places.tolist()], scores)

    def check_width(self, width: int) -> None:
        if width != self.width:
            raise ValueError(
                f"the queries have {width:,} values each, but the vectors have {self.width:,}; "
                "encode both with the same model"
            )


def open_collection(vectors: Any) -> Collection:
    """Open a path that `read_vectors` takes, or a matrix, whose ids are then its row numbers."""
    return Collection(vectors)
