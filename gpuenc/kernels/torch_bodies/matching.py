import torch
from torch import Tensor

from gpuenc.chunks import chunks


def match_rows(rows: Tensor, places: Tensor, queries: Tensor, scores: Tensor, kept: Tensor) -> Tensor:
    """Enter the rows' cosines to unit queries in lists of the best. Returns the rows' (N,) squared lengths.

    `scores` and the places `kept` for them are (lists, queries, top), in an order that suits the body. Each
    row goes to one list, so that threads need not share any. Start with scores of −∞, and give places in
    rising order: of equal scores the earlier stay. A zero row scores 0. The rows need not be finite.
    """
    squares, queries = rows.new_empty(len(rows)), queries.double()
    for part in chunks(len(rows), max(queries.shape), rows.device):
        wide = rows[part].double()
        squares[part] = exact = wide.square().sum(dim=1)
        cosines = (queries @ wide.T).div_(exact.sqrt().where(exact > 0, 1))
        _keep_top(cosines.to(scores.dtype).clamp_(-1, 1), places[part], scores[0], kept[0])
    return squares


def _keep_top(cosines: Tensor, places: Tensor, scores: Tensor, kept: Tensor) -> None:
    """Only the few that beat a query's worst are sorted. `topk` alone would settle ties at random."""
    most = int((cosines > scores[:, -1:]).sum(dim=1).max())
    rivals = cosines.topk(most, sorted=False).indices.sort().values
    ranked, order = torch.cat([scores, cosines.gather(1, rivals)], dim=1).sort(descending=True, stable=True)
    scores[:] = ranked[:, : scores.shape[1]]
    kept[:] = torch.cat([kept, places[rivals]], dim=1).gather(1, order[:, : scores.shape[1]])
