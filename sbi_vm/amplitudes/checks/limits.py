"""Upper limits from the likelihood ratio, which no prior enters."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_vm.amplitudes.checks.hypotheses import BestFit
from sbi_vm.optimize import maximize

__all__ = ["upper_limits"]

# The significance below which a quantity is consistent with zero: 95% for one real number, and
# for the modulus of two, which stays away from zero even when both vanish.
_SIGNED_THRESHOLD, _MODULUS_THRESHOLD = 1.96, 2.75
# Calibrated on toys. Wilks's 2.71, and even 3.84, cover too seldom where U is small.
_RISE = 5.0
# The rise enters to this power, as a wall that each search runs up against.
_STEEPNESS = 3
_ITERATIONS = 16

type Quantities = Callable[[Tensor], Tensor]


def upper_limits(
    best: BestFit, theta: Tensor, quantities: Quantities, summary: pd.DataFrame
) -> np.ndarray:
    """The largest size of each quantity at which χ² has risen by 5; NaN if it is clearly not 0.

    Args:
        theta: posterior draws, from which the searches start.
        summary: of the columns of `quantities(theta)`.
    """
    q16, q50, q84 = summary[["q16", "q50", "q84"]].to_numpy().T
    is_modulus = ((q16 >= 0) & summary["quantity"].str.match("abs_|re_[TU]11$")).to_numpy()
    threshold = np.where(is_modulus, _MODULUS_THRESHOLD, _SIGNED_THRESHOLD)
    near_zero = abs(q50) < threshold * np.where(q50 > 0, q50 - q16, q84 - q50)
    up, down = np.flatnonzero(near_zero), np.flatnonzero(near_zero & ~is_modulus)
    limits, column = np.full(len(summary), np.nan), np.concatenate([up, down])
    if len(column):
        side = torch.tensor([1.0] * len(up) + [-1.0] * len(down))
        ends = _furthest(best, theta, quantities, torch.from_numpy(column), side)
        np.fmax.at(limits, column, ends.abs().numpy())
    return limits


def _furthest(
    best: BestFit, theta: Tensor, quantities: Quantities, column: Tensor, side: Tensor
) -> Tensor:
    """The end of the likelihood's interval, for each column of `quantities` on its side."""
    likelihood = best.likelihood
    to_row = likelihood.columns_of(torch.eye(theta.shape[1], dtype=torch.float64)).T
    theta = torch.cat([likelihood.parameters_of(best.z), theta[::8]])
    values = quantities(theta)[:, column]
    centre, unit = values[0], side / values.std(0).clamp(min=1e-300)

    def rise(value: Tensor) -> Tensor:
        return (2 * (best.value - value) / _RISE).clamp(min=1e-6)

    def density(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.enable_grad():
            tracked = points.detach().requires_grad_()
            reach = (quantities(tracked).gather(1, column[:, None])[:, 0] - centre) * unit
            slope = torch.autograd.grad(reach.sum(), tracked)[0].nan_to_num()
        value, gradient, curvature = likelihood.expand(points @ to_row)
        gradient, curvature, height = (
            gradient @ to_row.T,
            to_row @ curvature @ to_row.T,
            rise(value),
        )
        # Its strength puts the wall of a Gaussian posterior at the wanted rise.
        push = (2 / _RISE * height ** (_STEEPNESS - 1))[:, None]
        bend = (
            (2 * (_STEEPNESS - 1) / _RISE / height)[:, None, None]
            * gradient[:, None]
            * gradient[..., None]
        )
        total = reach.detach() - height**_STEEPNESS / _STEEPNESS
        return total, slope + push * gradient, push[..., None] * (curvature + bend)

    # Each search starts towards the draw that reaches furthest for its rise.
    heights = rise(likelihood.log_prob(theta)).clamp(min=0.5)
    chosen = ((values - centre) * unit / heights.sqrt()[:, None])[1:].argmax(0) + 1
    metric = torch.linalg.inv(theta.T.cov())
    ends, _ = maximize(density, theta[chosen], metric, _ITERATIONS, tolerance=0.01)
    found = quantities(ends).gather(1, column[:, None])[:, 0] - centre
    # The rest of the way is a parabola.
    return centre + found / rise(likelihood.log_prob(ends)).clamp(min=0.5).sqrt()
