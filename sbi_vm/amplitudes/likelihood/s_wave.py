"""An interfering S wave: from its linear coefficients to its four real amplitudes."""

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.linear import Linear
from sbi_vm.amplitudes.likelihood.model import Model
from sbi_vm.optimize import by_autograd, maximize
from sbi_vm.simulators.vector_meson.amplitudes import from_components, to_components
from sbi_vm.simulators.vector_meson.gauge import reflections
from sbi_vm.simulators.vector_meson.intensity import bilinears
from sbi_vm.simulators.vector_meson.s_wave import s_wave_bilinears

__all__ = ["with_s_wave_amplitudes"]

_PRIOR_WIDTH = 0.2  # of each component, relative to the vector meson's amplitudes


def with_s_wave_amplitudes(
    problem: Linear, model: Model, amplitudes: Tensor
) -> tuple[Linear, Tensor]:
    """The problem about the joint maximum of both waves, and the S wave's part of each row there.

    Its free coefficients give way to the four amplitudes, and to their squares, which matter for a
    component that the interference cannot see.

    Args:
        amplitudes: of the reference.
    """
    tier, size = model.tier, model.tier.num_bilinears
    own = slice(model.varying.stop, model.of_envelope.start)
    others = torch.ones(len(problem.width), dtype=torch.bool)
    others[:size] = others[own] = False
    white, reference = problem.whitener(others), bilinears(amplitudes, tier)
    design = white @ problem.jacobian[: problem.fitted]
    observed = white @ (problem.residual - problem.jacobian @ problem.mean)[: problem.fitted]
    width = _PRIOR_WIDTH * float(amplitudes.norm())

    def coefficients(rows: Tensor) -> Tensor:
        return s_wave_bilinears(from_components(rows[..., 4:]), rows[..., :4], tier)

    def residuals(rows: Tensor) -> Tensor:
        change = bilinears(from_components(rows[:, 4:]), tier) - reference
        predicted = change @ design[:, :size].T + coefficients(rows) @ design[:, own].T
        return torch.cat([observed - predicted, rows[:, :4] / width], 1)

    density = by_autograd(residuals)
    starts = torch.nn.functional.pad(reflections(tier) * to_components(amplitudes), (4, 0))
    metric = 0.1 * design[:, :size].square().sum(0).mean() * torch.eye(starts.shape[1]).double()
    found, values = maximize(density, starts, metric, 25, tolerance=0.05)
    best = found[values.argmax()]
    precision = density(best[None])[2][0, :4, :4]
    steps = torch.nn.functional.pad(
        torch.linalg.cholesky(torch.linalg.inv(precision)).T, (0, len(best) - 4)
    )
    unit = torch.eye(4, len(best), dtype=torch.float64)
    central = coefficients(best)
    slopes = (coefficients(best + unit) - coefficients(best - unit)) / 2
    squares = (coefficients(best + steps) + coefficients(best - steps) - 2 * central) / 2

    jacobian, mean, widths = problem.jacobian.clone(), problem.mean.clone(), problem.width.clone()
    added = problem.jacobian[:, own] @ central
    jacobian[:, own], kept = 0, slice(own.start, own.start + 8)
    jacobian[:, kept] = problem.jacobian[:, own] @ torch.cat([slopes, squares]).T
    # The square of a standard normal has mean 1 and variance 2.
    mean[kept] = torch.cat([-best[:4], torch.ones(4)])
    widths[kept] = torch.tensor([width] * 4 + [2**0.5] * 4)
    return Linear(problem.residual - added, jacobian, problem.fitted, mean, widths), added
