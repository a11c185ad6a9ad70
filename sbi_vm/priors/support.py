"""The set of gauge-fixed parameters, and a bijection onto it."""

import math

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from sbi_vm.simulators.vector_meson.amplitudes import Tier

__all__ = ["GaugeDomain"]


class GaugeDomain(constraints.Constraint):
    """T11 ≥ 0, with U11 ≥ 0 (unpolarized tier) or |T11_flip| ≤ T11 (full), inside a box.

    The half-widths of the box are either all finite or all infinite.
    """

    event_dim = 1

    def __init__(self, tier: Tier, half_widths: Tensor) -> None:
        anchors = ("re_T11", "re_U11") if tier.name == "unpolarized" else ("re_T11",)
        self.positive = torch.tensor([name in anchors for name in tier.parameter_names])
        self.below_T11 = torch.tensor([name == "im_T11_flip" for name in tier.parameter_names])
        self.half_widths = half_widths

    def limits(self, T11: Tensor) -> tuple[Tensor, Tensor]:
        """Lower and upper limits of every parameter, given T11 with a trailing axis."""
        high = self.half_widths.to(T11)
        high = torch.where(self.below_T11.to(T11.device), torch.minimum(high, T11), high)
        return torch.where(self.positive.to(T11.device), 0, -high), high

    def check(self, value: Tensor) -> Tensor:
        low, high = self.limits(value[..., :1])
        return ((low <= value) & (value <= high)).all(-1)


class _OntoGaugeDomain(Transform):
    """A sigmoid for parameters with two limits, and an exponential for those with one."""

    domain = constraints.real_vector
    bijective = True

    def __init__(self, codomain: GaugeDomain) -> None:
        super().__init__()
        self.codomain = self._region = codomain
        self._two_sided = codomain.half_widths.isfinite() | codomain.below_T11
        self._one_sided = codomain.positive & ~self._two_sided

    def _offset_and_length(self, T11: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self._region.limits(T11)
        two_sided = self._two_sided.to(T11.device)
        return torch.where(two_sided, low, 0), torch.where(two_sided, high - low, 1)

    def _by_kind(self, two_sided: Tensor, one_sided: Tensor, free: Tensor) -> Tensor:
        others = torch.where(self._one_sided.to(free.device), one_sided, free)
        return torch.where(self._two_sided.to(free.device), two_sided, others)

    def _call(self, x: Tensor) -> Tensor:
        unit = self._by_kind(x.sigmoid(), x.clamp(max=80).exp(), x)
        T11_limit = float(self._region.half_widths[0])
        offset, length = self._offset_and_length(
            unit[..., :1] * (T11_limit if math.isfinite(T11_limit) else 1)
        )
        return offset + length * unit

    def _inverse(self, y: Tensor) -> Tensor:
        offset, length = self._offset_and_length(y[..., :1])
        precision = torch.finfo(y.dtype)
        unit = (y - offset) / length.clamp(min=precision.tiny)
        return self._by_kind(unit.logit(precision.eps), unit.clamp(min=precision.tiny).log(), unit)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        _, length = self._offset_and_length(y[..., :1])
        log_sigmoid = torch.nn.functional.logsigmoid
        slope = self._by_kind(log_sigmoid(x) + log_sigmoid(-x), x, torch.zeros_like(x))
        return (slope + length.log()).sum(-1)


biject_to.register(GaugeDomain, _OntoGaugeDomain)
