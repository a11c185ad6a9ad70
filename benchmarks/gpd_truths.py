"""GPDs that obey polynomiality, made without the package's basis or its integration of it."""

import torch
from scipy.special import beta as euler_beta
from torch import Tensor

from sbi_vm.gpd.data import GPDData
from sbi_vm.simulators.gpd.operators import GPD, Functionals, Kind, SubtractedRule, gauss_legendre


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))


def radon(double_distribution: GPD, x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
    """H⁺ of f(β, z, t, Q²) on β > 0, with α = (1 − β) z. Both sides are integrated together in β,
    so that the singularity of the sea cancels."""
    x, xi, t, Q2 = (part[..., None] for part in torch.broadcast_tensors(x, xi, t, Q2))
    u, du = gauss_legendre(48)
    # A map that flattens both ends, where the integrand has fractional powers.
    s, ds = u**3 / (u**3 + (1 - u) ** 3), 3 * (u * (1 - u)) ** 2 / (u**3 + (1 - u) ** 3) ** 2 * du

    def side(x: Tensor, beta: Tensor) -> Tensor:
        z = (x - beta) / (xi * (1 - beta))
        return double_distribution(beta, z.clamp(-1, 1), t, Q2) * (z.abs() < 1) / xi

    split = torch.where(x < xi, (xi - x) / (1 + xi), (x - xi) / (1 - xi))
    length = (x + xi) / (1 + xi) - split
    below, above = (split * s).clamp(min=1e-30), (split + length * s).clamp(1e-30, 1 - 1e-15)
    inner = (side(x, below) - side(-x, below)) * split * (x < xi)
    return ((inner + side(x, above) * length) * ds).sum(-1)


def _random_part(size: float, intercept: float, falloff: float, regge_slope: float) -> GPD:
    order, order_drift = _uniform(0.6, 3), _uniform(-0.4, 1.5)
    hump, slope, growth = _uniform(-0.6, 1.5), _uniform(0, 2.5), _uniform(-0.15, 0.15)
    root, linear = _uniform(-1, 2), _uniform(0.3, 4)
    ripple, frequency, phase = _uniform(0, 0.25), _uniform(3, 10), _uniform(0, 6.3)

    def double_distribution(beta: Tensor, z: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        b = order + order_drift * beta
        norm = torch.from_numpy(euler_beta(0.5, b.numpy() + 1)) * (1 + hump / (2 * b + 3))
        profile = (1 - z**2) ** b * (1 + hump * z**2) / norm / (1 - beta)
        shape = (1 + root * beta.sqrt() + linear * beta) * (
            1 + ripple * (frequency * beta.sqrt() + phase).sin()
        )
        regge = beta ** -(intercept + regge_slope * t) * (1 - beta) ** falloff
        return size * torch.exp(slope * t) * (Q2 / 4) ** growth * regge * shape * profile

    return double_distribution


def random_truth() -> GPD:
    """Valence and sea with fractional, β-dependent, humped profiles and ripples; and a D-term."""
    valence = _random_part(
        _uniform(0.3, 1.5), _uniform(0.3, 0.7), _uniform(2.5, 4.5), _uniform(0.5, 1.1)
    )
    sea = _random_part(_uniform(0, 0.3), _uniform(0.95, 1.25), _uniform(5, 9), _uniform(0, 0.3))
    first, second, power = _uniform(-1.5, 0.5), _uniform(-1, 1), _uniform(1, 2.5)

    def gpd(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        z = (x / xi).clamp(max=1)
        d_term = (1 - z**2) ** power * z * (first + second * z**2) / (1 - t) ** 3
        return radon(lambda *point: valence(*point) + sea(*point), x, xi, t, Q2) + d_term

    return gpd


def pseudo_data(truth: GPD, kinds: list[int], xi: Tensor, t: Tensor, Q2: Tensor) -> GPDData:
    """5% noise, on integrals with twice the nodes that the fits use."""
    functionals = Functionals.grid(kinds, xi, t, Q2)
    precise = Functionals(**{**vars(functionals), "rule": SubtractedRule(64, 120)})
    values = precise(truth)
    errors = 0.05 * values.abs()
    return GPDData.of_one_function(functionals, values + errors * torch.randn_like(values), errors)


ALL_KINDS = [int(Kind.REAL), int(Kind.IMAGINARY), 2, 4, 6]
