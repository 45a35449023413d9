from torch import Tensor


def squares_and_products(rows: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """(N,) squared lengths of the rows, and their (queries, N) products. The rows need not be finite."""
    wide = rows.double()
    return wide.square().sum(dim=1).to(rows.dtype), (queries.double() @ wide.T).to(rows.dtype)
