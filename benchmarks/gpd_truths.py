"""GPDs that obey polynomiality, made without the package's basis or its integration of it."""

from collections.abc import Callable
from functools import cache

import torch
from scipy.special import beta as euler_beta
from torch import Tensor

from sbi_vm.gpd.data import GPDData
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import GPD, Functionals, Kind, SubtractedRule, gauss_legendre

ALL_KINDS = [int(Kind.REAL), int(Kind.IMAGINARY), 2, 4, 6]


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


def _with_radon(double_distribution: GPD) -> GPD:
    return lambda *point: radon(double_distribution, *point)


def _radyushkin(orders: tuple[float, float], falloffs: tuple[float, float]) -> GPD:
    """Valence and sea with a nucleon's momentum fractions, and one profile."""
    order = orders[0] * (orders[1] / orders[0]) ** _uniform(0, 1)
    falloff, intercept, regge_slope = _uniform(*falloffs), _uniform(0.35, 0.65), _uniform(0.7, 1.2)
    valence = _uniform(0.1, 0.2) / euler_beta(2 - intercept, falloff + 1)
    sea, sea_intercept, sea_slope = _uniform(0, 0.2), _uniform(1, 1.2), _uniform(1.5, 3)

    def double_distribution(beta: Tensor, z: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        rest = 1 - beta
        forward = valence * beta ** -(intercept + regge_slope * rest * t) * rest**falloff
        forward += sea * beta**-sea_intercept * rest ** (falloff + 4) * (sea_slope * t).exp()
        return forward * (1 - z**2) ** order / euler_beta(0.5, order + 1) / rest

    return _with_radon(double_distribution)


def _with_d_term() -> GPD:
    base, mass2, power = _radyushkin((1, 2), (3, 4)), _uniform(0.6, 2), _uniform(2, 3)
    first = _uniform(-2.5, -0.3)
    third, fifth = first * _uniform(0, 0.35), first * _uniform(0, 0.12)

    def gpd(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        z = (x / xi).clamp(max=1)
        series = first * 3 * z + third * 2.5 * z * (7 * z**2 - 3)
        series += fifth * 21 / 8 * z * (33 * z**4 - 30 * z**2 + 5)
        return base(x, xi, t, Q2) + 5 / 9 * (1 - z**2) * series / (1 - t / mass2) ** power

    return gpd


def _normalized(double_distribution: GPD) -> GPD:
    """With a momentum fraction of 0.1 to 0.2."""
    gpd = _with_radon(double_distribution)
    momentum = Functionals.grid([2], *torch.tensor([[0.01], [0.0], [4.0]]))(gpd)
    size = _uniform(0.1, 0.2) / float(momentum)
    return lambda *point: size * gpd(*point)


def _spectator() -> GPD:
    """A quark and a scalar diquark, after Hwang and Müller, with a Regge factor."""
    quark, diquark = _uniform(0.3, 0.5), _uniform(0.8, 1.1)
    power, intercept, regge_slope = _uniform(0.8, 1.5), _uniform(0.2, 0.6), _uniform(0.2, 0.9)

    def double_distribution(beta: Tensor, z: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        room = (1 - beta) ** 2 * (1 - z**2)
        mass2 = (1 - beta) * quark**2 + beta * diquark**2 - beta * (1 - beta) * 0.88 - room * t / 4
        regge = beta ** -(intercept + regge_slope * t)
        return regge * (quark / 0.938 + beta) * room**power / mass2 ** (2 * power + 1)

    return _normalized(double_distribution)


def _overlap() -> GPD:
    """With the t-dependence of overlapping Gaussian wave functions, which ties t to β and α."""
    intercept, size = _uniform(0.2, 0.6), _uniform(0.5, 1.2)
    order, hump = _uniform(1, 2), _uniform(0, 4)

    def double_distribution(beta: Tensor, z: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        room = (1 - beta) ** 2 * (1 - z**2)
        overlap = torch.exp(size * t * room / (2 * (beta + 0.05) * (1 - beta)))
        return beta**-intercept * (1 + hump * beta) * room**order * overlap

    return _normalized(double_distribution)


def _polynomial_terms(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
    i, j = torch.cartesian_prod(torch.arange(12), torch.arange(7)).T.double()[..., None, None, None]

    def polynomials(beta: Tensor, z: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        waves = torch.cos(i * (2 * beta - 1).acos()) * torch.cos(2 * j * z.acos())
        return beta * (1 - beta) ** 3 * (1 - z**2) * waves

    return radon(polynomials, x, xi, t, Q2)


_SHADOW_AT = (torch.linspace(0.01, 0.99, 50).double()[None], *torch.tensor([0.2, -0.3, 4]).double())


@cache
def _shadow_weights() -> Tensor:
    """Rows of weights of `_polynomial_terms` that no CFF or moment sees, the smoothest first."""
    everywhere = Functionals.grid(ALL_KINDS, torch.linspace(0.01, 0.9, 24), *_SHADOW_AT[2:])
    seen = everywhere(_polynomial_terms, 2)
    vectors, values, _ = torch.linalg.svd(seen / seen.norm(dim=0))
    null = vectors[:, int((values > 1e-9 * values[0]).sum()) :]
    return (null @ torch.linalg.svd(null.T @ _polynomial_terms(*_SHADOW_AT)[:, 0]).U).T


def shadow(of: GPD, share: float, mix: Tensor) -> GPD:
    """A mix of the smoothest shadow GPDs, with this share of a GPD's peak at ξ = 0.2, t = −0.3."""
    weights = mix.double() @ _shadow_weights()[: len(mix)]
    peak = (weights @ _polynomial_terms(*_SHADOW_AT)[:, 0]).abs().max()
    weights *= share * of(*_SHADOW_AT).abs().max() / peak

    def gpd(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        x, xi, t, Q2 = torch.broadcast_tensors(x, xi, t, Q2)
        distinct, index = torch.stack([x, xi]).flatten(1).unique(dim=1, return_inverse=True)
        chunks = distinct[:, None].split(256, 2)
        values = [weights @ _polynomial_terms(*c, *_SHADOW_AT[2:])[:, 0] for c in chunks]
        return torch.cat(values)[index].view_as(x) * (1.3 / (1 - t)) ** 2

    return gpd


def _with_shadow(shares: tuple[float, float]) -> GPD:
    base = _radyushkin((1, 2), (3, 4))
    hidden = shadow(base, _uniform(*shares), torch.randn(2))
    return lambda x, xi, t, Q2: base(x, xi, t, Q2) + hidden(x, xi, t, Q2)


TUNING_FAMILIES: dict[str, Callable[[], GPD]] = {
    "rippled": random_truth,
    "profiles 0.5 to 5": lambda: _radyushkin((0.5, 5), (3, 4)),
    "hard large x": lambda: _radyushkin((1, 2), (1, 2.5)),
    "D-terms": _with_d_term,
    "spectator": _spectator,
    "shadows of 2-6%": lambda: _with_shadow((0.02, 0.06)),
    "shadows of 6-15%": lambda: _with_shadow((0.06, 0.15)),
}
OTHER_FAMILIES: dict[str, Callable[[], GPD]] = {
    "overlap": _overlap,
    "soft large x": lambda: _radyushkin((1, 2), (5, 7)),
    "GK": goloskokov_kroll,
}


def pseudo_data(truth: GPD, kinds: list[int], xi: Tensor, t: Tensor, Q2: Tensor) -> GPDData:
    """5% noise, on integrals with twice the nodes that the fits use."""
    functionals = Functionals.grid(kinds, xi, t, Q2)
    precise = Functionals(**{**vars(functionals), "rule": SubtractedRule(64, 120)})
    values = precise(truth)
    errors = 0.05 * values.abs()
    return GPDData.of_one_function(functionals, values + errors * torch.randn_like(values), errors)
