"""Newton's method for many linear SVMs on the same samples (after Keerthi and DeCoste, 2005).

Each problem minimises ½|w|² + Σ cᵢ max(0, 1 − yᵢ w·xᵢ)². Only the samples with positive slack
1 − yᵢ w·xᵢ bend it, so its Hessian is I + Σ hᵢ xᵢxᵢᵀ, with curvature hᵢ = 2cᵢ for them and 0 for the rest.
Tensors are float64, with one row for each problem.
"""

import torch
from torch import Tensor
from torch.linalg import vecdot

from gpuenc.classifiers.spaces import Space

_LINE_SEARCH_STEPS = 60


@torch.inference_mode()  # which makes each of many small calls cheaper
def minimize(
    space: Space, signs: Tensor, costs: Tensor, tol: float, max_iter: int, start: Tensor | None = None
) -> tuple[Tensor, int, bool]:
    """Solve the problems with (K, N) labels `signs`, each ±1, and (K, N) `costs`, from `start` or from zero.

    Returns the solutions as vectors of `space`, the number of steps, and whether all converged.
    """
    w = signs.new_zeros(len(signs), space.size) if start is None else start
    solutions, unsolved = torch.empty_like(w), torch.arange(len(signs), device=signs.device)
    slack = torch.ones_like(signs) if start is None else 1 - signs * space.scores(start)
    bends = 2 * costs
    for n_steps in range(max_iter + 1):
        curvature = _where_positive(slack, bends)
        pull = curvature * slack
        gradient = w - space.combine(pull * signs)
        # Half the squared gradient is the duality gap, so this bounds the objective's relative error by tol².
        twice_objective = space.inner(w, w, signs.addcmul(signs, slack, value=-1)) + vecdot(pull, slack)
        solved = space.inner(gradient, gradient) <= tol**2 * twice_objective
        if (n_solved := int(solved.sum())) == len(solved) or n_steps == max_iter:
            break
        if n_solved:
            solutions[unsolved], going = w, (~solved).nonzero()[:, 0]
            unsolved, w, signs, bends, slack, curvature, gradient = (
                part.index_select(0, going)
                for part in (unsolved, w, signs, bends, slack, curvature, gradient)
            )
        step = _newton_step(space, curvature, gradient)
        scores = space.scores(step)
        gain = signs * scores
        length = _line_search(
            space.inner(w, step, scores), space.inner(step, step, scores), bends, slack, gain
        )
        w, slack = w.addcmul(length, step), slack.addcmul(length, gain, value=-1)
    solutions[unsolved] = w
    return solutions, n_steps, n_solved == len(solved)


def _newton_step(space: Space, curvature: Tensor, gradient: Tensor) -> Tensor:
    """Solve Hessian · step = −gradient.

    Conjugate gradients serve all problems with one matrix product a round, but crawl on badly scaled
    data. They get as much work as factorising would take; what they leave unsolved is factorised.
    """
    if (exact := space.solve_small_hessians(curvature, gradient)) is not None:
        return -exact
    step = torch.zeros_like(gradient)
    going = torch.ones_like(gradient[:, 0], dtype=torch.bool)
    residual = direction = -gradient
    residual_scores = direction_scores = space.scores(residual)
    error = space.inner(residual, residual, residual_scores)
    decrease = torch.zeros_like(error)
    for _ in range(space.rounds_per_factorization(int(curvature.count_nonzero()) // len(curvature))):
        bent = direction + space.combine(curvature * direction_scores)
        length = torch.where(going, error / space.inner(bent, direction, direction_scores), 0)
        step += length[:, None] * direction
        decrease += length * error
        residual = residual - length[:, None] * bent
        residual_scores = space.scores(residual)
        error, previous = space.inner(residual, residual, residual_scores), error
        # The Hessian is at least I, so `error` bounds the decrease that is still to be had.
        going &= error > 0.1 * decrease
        if not going.any():
            break
        kept = torch.where(going, error / previous, 0)[:, None]
        direction = residual + kept * direction
        direction_scores = residual_scores + kept * direction_scores
    for problem in going.nonzero()[:, 0].tolist():
        step[problem] = -space.solve_hessian(curvature[problem], gradient[problem])
    return step


def _line_search(
    w_dot_step: Tensor, step_dot_step: Tensor, bends: Tensor, slack: Tensor, gain: Tensor
) -> Tensor:
    """The (K, 1) best step lengths, where a unit step takes `gain` off each sample's slack.

    The slope is piecewise linear and rising: Newton's method finds its zero, kept in a bracket.
    """
    length = torch.ones_like(w_dot_step)
    low, high = torch.zeros_like(length), torch.full_like(length, torch.inf)
    rate = bends * gain
    for _ in range(_LINE_SEARCH_STEPS):
        pull = _where_positive(slack.addcmul(length.unsqueeze(1), gain, value=-1), rate)
        guess = (vecdot(pull, slack) - w_dot_step) / (vecdot(pull, gain) + step_dot_step)
        settled = (guess - length).abs() <= 1e-9 * length
        if settled.all():
            length = guess
            break
        short = guess > length
        low, high = length.where(short, low), high.where(short, length)
        length = guess.where(settled | ((low < guess) & (guess < high)), (low + high) / 2)
    return length.unsqueeze(1)


def _where_positive(slack: Tensor, values: Tensor) -> Tensor:
    """`values * (slack > 0)`, without the slow passage through booleans."""
    return slack.sign().relu_().mul_(values)
