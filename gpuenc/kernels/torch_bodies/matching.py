import torch
from torch import Tensor


def match_rows(rows: Tensor, places: Tensor, queries: Tensor, scores: Tensor, kept: Tensor) -> Tensor:
    """Enter the rows' cosines to unit queries in lists of the best. Returns the rows' (N,) squared lengths.

    `scores` and the places `kept` for them are (lists, queries, top), in an order that suits the body. Each
    row goes to one list, so that threads need not share any. Start with scores of −∞, and give places in
    rising order: of equal scores the earlier stay. A zero row scores 0. The rows need not be finite.
    """
    wide, top = rows.double(), scores.shape[2]
    squares = wide.square().sum(dim=1)
    cosines = (queries.double() @ wide.T / squares.sqrt().where(squares > 0, 1)).to(scores.dtype)
    ranked, order = torch.cat([scores[0], cosines], dim=1).sort(descending=True, stable=True)
    scores[0] = ranked[:, :top]
    kept[0] = torch.cat([kept[0], places.expand_as(cosines)], dim=1).gather(1, order[:, :top])
    return squares.to(rows.dtype)
