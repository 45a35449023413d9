"""The backward pass of any primitive: its torch body runs again under autograd, a piece at a time.

Only the arguments are kept from the forward pass, which is therefore free to use any body.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuenc.kernels.pieces import Piece
from gpuenc.operators import Operator, register


class Gradient:
    """Gives `operator` its derivative, through a second operator, `torch.ops.gpuenc.<name>_backward`.

    The results whose places are listed as `constant` have none. `own_body` may offer, for a first argument,
    a function that takes the cotangents and the arguments, and gives all gradients by name.
    """

    def __init__(
        self,
        operator: Operator,
        torch_body: Callable[..., Any],
        pieces: Callable[..., Iterable[Piece]],
        constant: Sequence[int],
        own_body: Callable[[Tensor], Callable[..., dict[str, Tensor]] | None] = lambda _: None,
    ) -> None:
        self.own_body = own_body
        self.operator, self.torch_body, self.pieces, self.constant = operator, torch_body, pieces, constant
        self.op = register(
            f"{operator.name}_backward",
            f"(Tensor?[] cotangents, int[] wanted, {operator.parameters}) -> Tensor[]",
            self._first_order,
            lambda _, wanted, *flat: [flat[place].new_empty(flat[place].shape) for place in wanted],
        )
        torch.library.register_autograd(operator.op, self._backward, setup_context=self._save)

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*(part if isinstance(part, Tensor) else None for part in inputs))
        ctx.settings = [None if isinstance(part, Tensor) else part for part in inputs]
        ctx.mark_non_differentiable(*(_as_tuple(output)[place] for place in self.constant))
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        flat = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.settings, strict=True)]
        wanted = [place for place, needed in enumerate(ctx.needs_input_grad) if needed]
        if torch.is_grad_enabled():  # for a second derivative, the whole graph must stay
            views = [part.view_as(part) if place in wanted else part for place, part in enumerate(flat)]
            results = self.torch_body(*self.operator.rebuild(views))
            gradients = _pull_back(results, cotangents, [views[place] for place in wanted], create_graph=True)
        else:
            gradients = self.op(cotangents, wanted, *flat)
        return tuple(map(dict(zip(wanted, gradients, strict=True)).get, range(len(flat))))

    @torch.inference_mode(False)  # this brings back autograd, which the dispatcher hides from an operator
    def _first_order(self, cotangents: list[Tensor | None], wanted: list[int], *flat: Any) -> list[Tensor]:
        leaves = [part.detach().contiguous() if isinstance(part, Tensor) else part for part in flat]
        if body := self.own_body(leaves[0]):
            found = body(cotangents, *self.operator.rebuild(leaves))
            return [found[self.operator.flat_names[place]].contiguous() for place in wanted]
        shared = [leaves[place].requires_grad_() for place in wanted if place > 0]
        totals = [flat[place].new_zeros(flat[place].shape) for place in wanted]
        first, *others = self.operator.rebuild(leaves)
        for piece in self.pieces(first, *others):
            rows = first[piece.rows].requires_grad_(0 in wanted)
            gradients = _pull_back(
                self.torch_body(rows, *piece.others),
                [None if part is None else part.detach()[piece.results] for part in cotangents],
                [rows, *shared] if rows.requires_grad else shared,
            )
            for place, total, gradient in zip(wanted, totals, gradients, strict=True):
                total[piece.rows if place == 0 else ...] += gradient
        return totals


def _pull_back(
    results: Any, cotangents: Sequence[Tensor | None], inputs: list[Tensor], create_graph: bool = False
) -> Sequence[Tensor]:
    """The product of the cotangents with the Jacobian. Passing them as `grad_outputs` would import SymPy."""
    pairs = zip(_as_tuple(results), cotangents, strict=True)
    terms = [(result * part).sum() for result, part in pairs if part is not None and result.requires_grad]
    if not terms:
        return [torch.zeros_like(part) for part in inputs]
    return torch.autograd.grad(terms, inputs, create_graph=create_graph, materialize_grads=True)


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else results
