"""Priors on the helicity amplitudes."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.distributions import Distribution

from sbi_vm.priors.blocks import HIERARCHY, PHYSICAL, BlockDensity
from sbi_vm.priors.box import BoxDensity
from sbi_vm.priors.support import GaugeDomain
from sbi_vm.simulators.vector_meson.amplitudes import HELICITIES, Tier, get_tier
from sbi_vm.simulators.vector_meson.kinematics import PROTON_MASS

__all__ = ["AmplitudePrior", "PriorKind", "threshold_envelope"]

PriorKind = Literal["physical", "hierarchical", "isotropic", "box"]


def threshold_envelope(tier: Tier, t_prime: float) -> Tensor:
    """(√t′/M)^n, at most 1, for each flip amplitude, and 1 for the others.

    T and U each mix the helicity changes ±(μ − ν), so n is the smaller of the two powers that
    angular momentum demands, ||μ − ν| − 1|.
    """
    if not t_prime > 0:
        raise ValueError(f"t_prime = t_min − t must be positive, not {t_prime}.")
    base = min(1.0, math.sqrt(t_prime) / PROTON_MASS)
    flip = [base ** abs(abs(meson - photon) - 1) for meson, photon in HELICITIES.values()]
    return torch.tensor([1.0] * len(flip) + flip, dtype=torch.float64)[: tier.num_amplitudes]


class AmplitudePrior(Distribution):
    """A prior on the 16, 17 or 34 gauge-fixed parameters, named in `parameter_names`.

    Args:
        tier: "unpolarized", "longitudinal" or "full".
        kind: "physical" gives the helicity-changing, unnatural and flip blocks a size each,
            relative to T11 and T00, and lets T01 and U11 lead theirs. "hierarchical" has isotropic
            blocks of log-uniform size. "isotropic" is one Gaussian for all amplitudes. "box" is
            the paper's flat box times a factor uniform in [0.03, 1].
        scale: the RMS of √Σ|A|², or the half-width of the box. Nothing else has units.
        t_prime: t_min − t in GeV², to give the flip amplitudes their threshold behaviour.
        concentration: the shape of the gamma distribution of Σ|A|²; smaller is wider. The default
            is that of a Gaussian. The box ignores it.
    """

    arg_constraints = {}  # noqa: RUF012

    def __init__(
        self,
        tier: str = "unpolarized",
        kind: PriorKind = "physical",
        scale: float = 1.0,
        t_prime: float | None = None,
        concentration: float | None = None,
    ) -> None:
        if kind not in get_args(PriorKind):
            raise ValueError(f"Unknown prior {kind!r}. Choose one of {get_args(PriorKind)}.")
        if not 0 < scale < math.inf:
            raise ValueError(f"scale must be positive, not {scale}.")
        self.tier, self.kind, self.scale = get_tier(tier), kind, scale
        self.parameter_names = list(self.tier.parameter_names)
        widths = scale * threshold_envelope(self.tier, math.inf if t_prime is None else t_prime)
        half_widths = self.tier.parameters(torch.complex(widths, widths))
        self._domain = GaugeDomain(self.tier, half_widths * (1 if kind == "box" else math.inf))
        self.density: BlockDensity | BoxDensity
        if kind == "box":
            self.density = BoxDensity(self.tier, self._domain)
        else:
            self.density = BlockDensity(
                self.tier,
                {"physical": PHYSICAL, "hierarchical": HIERARCHY}.get(kind, ()),
                widths.repeat_interleave(2),
                concentration or self.tier.num_amplitudes,
            )
        self.device = torch.device("cpu")
        super().__init__(event_shape=half_widths.shape, validate_args=False)

    @property
    def support(self) -> GaugeDomain:
        return self._domain

    def to(self, device: str | torch.device) -> "AmplitudePrior":
        """A copy whose draws go to this device. Densities follow their argument."""
        moved = copy(self)
        moved.device = torch.device(device)
        return moved

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        theta = self.density.sample_parameters(math.prod(sample_shape))
        return theta.to(self.device, torch.float32).reshape(*sample_shape, *self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        rows = value.reshape(-1, value.shape[-1])
        log_density = self.density.log_prob(rows).view(value.shape[:-1])
        return torch.where(self._domain.check(value), log_density, -math.inf)

    def __repr__(self) -> str:
        return f"AmplitudePrior({self.tier.name!r}, kind={self.kind!r}, scale={self.scale})"
