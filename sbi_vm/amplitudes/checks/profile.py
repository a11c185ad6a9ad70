"""How much of each interval the prior sets, judged by the profile likelihood.

If the data determine a quantity, its profile χ² rises by 3.84 from the posterior median to the
ends of the 95% interval. The prior's share is the part of that rise which is missing; for
Gaussians, it is the prior's share of the precision.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.forms import Likelihood
from sbi_vm.simulators.vector_meson.intensity import bilinears

__all__ = ["prior_fractions"]

_LEVELS = (0.025, 0.5, 0.975)
_RISE = 3.84
_ITERATIONS = 16
_STIFFNESS = 20  # each quantity is held to this fraction of its 68% half-width
_STEP = 1e-6


def prior_fractions(
    likelihood: Likelihood, theta: Tensor, quantities: Callable[[Tensor], Tensor]
) -> Tensor:
    """A number from 0 to 1 for each column of `quantities(theta)`, given posterior draws theta."""
    tier, scale = likelihood.tier, likelihood.scale or 1.0
    values = quantities(theta)
    targets = values.quantile(torch.tensor(_LEVELS).to(values), 0)
    tolerance = ((targets[2] - targets[0]) / (4 * _STIFFNESS)).clamp(min=1e-300).repeat(3)
    column = torch.arange(values.shape[1]).repeat(3)[:, None]
    # Start from the most likely of the draws that are near each target.
    nearby = (values - targets[:, None]).abs().topk(len(theta) // 100, 1, largest=False).indices

    def c_of(points: Tensor) -> Tensor:
        return bilinears(tier.amplitudes(points / scale), tier)

    fit = likelihood.of_bilinears(c_of(theta).T)[0]
    starts = nearby.gather(1, fit[nearby].argmax(1, keepdim=True))
    curvature = likelihood.curvature(c_of(theta).mean(0))
    metric = torch.linalg.inv(theta.T.cov())
    shifts = _STEP * scale * torch.eye(theta.shape[1]).to(theta)

    @torch.enable_grad()
    def evaluate(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Half the penalized χ², its gradient, and its Gauss-Newton Hessian."""
        tracked = points.detach().requires_grad_()
        pull = (quantities(tracked).gather(1, column)[:, 0] - targets.flatten()) / tolerance
        by_pull, pull = torch.autograd.grad(pull.sum(), tracked)[0].nan_to_num(), pull.detach()
        c = c_of(points)
        jacobian = (c_of(points[:, None] + shifts) - c[:, None]) / (_STEP * scale)
        value, by_c = likelihood.of_bilinears(c.T)
        gradient = pull[:, None] * by_pull - (jacobian @ by_c.T[..., None])[..., 0]
        hessian = jacobian @ curvature @ jacobian.mT + by_pull[..., None] * by_pull[:, None]
        return pull**2 / 2 - value, gradient, hessian

    # Levenberg-Marquardt, for all quantities and levels at once.
    points = theta[starts.flatten()]
    cost, gradient, hessian = evaluate(points)
    damping = torch.full_like(cost, 0.3)
    for _ in range(_ITERATIONS):
        trial = points - torch.linalg.solve(hessian + damping[:, None, None] * metric, gradient)
        new = evaluate(trial)
        better = new[0] < cost
        for kept, proposed in zip((points, cost, gradient, hessian), (trial, *new), strict=True):
            kept[better] = proposed[better]
        damping = damping * torch.where(better, 0.5, 4)
    low, middle, high = cost.view(3, -1)
    return (1 - (low + high - 2 * middle) / _RISE).clamp(0, 1)
