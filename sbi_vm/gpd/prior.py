"""The default method's prior: Gaussian freedom around an envelope that is itself uncertain.

A GPD is Σ shapes × envelope × (modes in β and α) × (modes in flavour, t and Q²), with standard
normal coefficients. Every mode is defined for all t ≤ 0 and Q², so no fit has a range.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from sbi_vm.gpd.data import Channel
from sbi_vm.simulators.gpd.flavours import FLAVOURS
from sbi_vm.simulators.gpd.operators import Functionals
from sbi_vm.simulators.gpd.shapes import SPACING, Shapes, shadow_modes

__all__ = ["SMALLEST_XI", "Rows", "SectorPrior"]

SMALLEST_XI = 1e-5
_CENTRES = torch.arange(-13.1, 6.6, SPACING, dtype=torch.float64)
_LOG_BETA, _LOG_REST = torch.nn.functional.logsigmoid(torch.stack([_CENTRES, -_CENTRES]))
_ORDERS = (0.5, 1.0, 2.0, 4.0, 8.0)
_PION_MASS2 = 0.1396**2

# The constants below were set by closure on the tuning families of benchmarks/gpd_truths.py. The
# evidence cannot set them, because it does not see the null space.
_MEAN_PROFILE = (0.0, 0.6, 0.4, 0.0, 0.0)
# Changes of the profile, which leave the forward limit alone, scaled by their sd.
_PROFILE_CHANGES = (
    (0.3, 0.3, -0.25, -0.25, -0.1),
    (0.5, -0.6, -0.3, 0.2, 0.2),
    (-0.5, 1.2, -1.0, 0.0, 0.3),
)
# The relative sd, and the correlation length in logit β, of each modulation.
_FORWARD_MODULATIONS = ((0.5, 3.0), (0.12, 1.0))
_PROFILE_MODULATIONS = ((0.7, 1e3), (0.25, 3.0))
# A further one grows as ln(1 − β), since the fall-off need not be a power.
_TAIL_SD = 0.12
# Freedom that does not fall with the envelope, in units of the momentum fraction: a hard tail,
# β (1 − β)^1.5 with this sd and correlation length, and shadow GPDs of about 4% of the peak.
_HARD_TAIL, _SHADOW_SD = (4.0, 2.0), 0.9
# The sd of the logarithm of that tail's size, so that moments can rule it out.
_HARD_TAIL_SPREAD = 0.8
_INNER_SD = (1.8, 0.15, 0.03)
# The relative sd, the correlation length and the number of modes, in the variables of `rows`.
_IN_T, _IN_Q2 = (0.25, 0.5, 4), (0.15, 0.7, 3)
_FLAVOUR_SIZES = (1.0, 1.0, 0.3)

# Each parameter of an envelope: its typical value for H⁺, and how far it may lie from that.
_ENVELOPE = {
    "log_size": (-0.7, 2.0),
    "intercept": (0.7, 0.25),
    "log_falloff": (1.25, 0.45),
    "regge_slope": (0.8, 0.5),
    "slope": (0.7, 1.0),
    "growth": (0.0, 0.2),
}
# The D-term's size is loose, or data that ask for a large one would inflate the whole GPD.
_INNER_ENVELOPE = {"log_size": (0.0, 1.2), "slope": (2.7, 0.8)}
# F⁻ and the axial GPDs have little sea, and positivity makes E and Ẽ fall faster than H.
_VALENCE_INTERCEPT, _FLIP_LOG_FALLOFF, _ET_LOG_SIZE = 0.5, 1.55, 1.0


def _gaussian_kernel(first: Tensor, second: Tensor, length: float) -> Tensor:
    return torch.exp(-0.5 * ((first[:, None] - second) / length) ** 2)


def _modes_in_beta(modulations: tuple[tuple[float, float], ...], tail_sd: float) -> Tensor:
    kernel = sum(sd**2 * _gaussian_kernel(_CENTRES, _CENTRES, size) for sd, size in modulations)
    tail = torch.outer(_LOG_REST, _LOG_REST) * _gaussian_kernel(_CENTRES, _CENTRES, 1.0)
    values, vectors = torch.linalg.eigh(kernel + tail_sd**2 * tail)
    kept = values > 0.02
    return vectors[:, kept] * values[kept].sqrt()


@cache
def _shape_modes() -> Tensor:
    """Shapes (rows) in terms of coefficients, of which the first is the envelope itself."""
    forward = _modes_in_beta(_FORWARD_MODULATIONS, _TAIL_SD)
    blocks = [(_MEAN_PROFILE, torch.cat([torch.ones_like(forward[:, :1]), forward], 1))]
    blocks += [(change, _modes_in_beta(_PROFILE_MODULATIONS, 0)) for change in _PROFILE_CHANGES]
    modes = torch.cat([b.new_tensor(profile)[:, None, None] * b for profile, b in blocks], 2)
    # With a sea's small β, the flattest profile would make a spike at x = ξ. The next takes over.
    handed_over = modes[0] * (-(_CENTRES[:, None] + 4) / 1.5).sigmoid()
    modes[0] -= handed_over
    modes[1] += handed_over
    return modes.flatten(0, 1)


@cache
def _hard_tail_modes() -> Tensor:
    (sd, length), size = _HARD_TAIL, torch.exp(2 * _LOG_BETA + 2.5 * _LOG_REST)
    kernel = sd**2 * _gaussian_kernel(_CENTRES, _CENTRES, length) * torch.outer(size, size)
    values, vectors = torch.linalg.eigh(kernel)
    modes = (vectors * values.clamp(min=0).sqrt())[:, -6:].contiguous()
    return torch.kron(modes.new_tensor(_MEAN_PROFILE)[:, None], modes)


def _smooth_modes(values: Tensor, sd: float, length: float, count: int) -> Tensor:
    """A constant, and the leading modes of a Gaussian process on (0, 1)."""
    anchors = torch.linspace(0, 1, 16, dtype=torch.float64)
    variances, vectors = torch.linalg.eigh(_gaussian_kernel(anchors, anchors, length))
    projection = vectors[:, -count:] / variances[-count:].sqrt()
    modes = sd * _gaussian_kernel(values, anchors, length) @ projection
    # The leading mode is nearly constant, and the constant stands for it.
    return torch.cat([torch.ones_like(modes[:, :1]), modes[:, :-1]], 1)


def _kron_rows(left: Tensor, right: Tensor) -> Tensor:
    return (left[:, :, None] * right[:, None]).flatten(1)


@dataclass(frozen=True)
class Rows:
    """All that the prior needs of some functionals, whatever the envelope.

    Attributes:
        smooth: the modes in flavour, t and Q².
        gpd: the position of each row's GPD among the sector's.
    """

    shapes: Tensor
    shadows: Tensor
    smooth: Tensor
    t: Tensor
    Q2: Tensor
    gpd: Tensor

    def __getitem__(self, rows: Tensor) -> "Rows":
        return Rows(*(column[rows] for column in vars(self).values()))

    @classmethod
    def joined(cls, parts: list["Rows"]) -> "Rows":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class SectorPrior:
    """F⁺ or F⁻ of GPDs that are fitted together: H and E, which share the D-term, or H̃ or Ẽ.

    An envelope is e^(log_size + slope·τ) β^(−α) (1 − β)^falloff (Q²/4)^growth, with
    α = intercept + regge_slope·τ and τ = −ln(1 − t/GeV²), so that it falls as a power of t.
    `shifts` are the parameters of all envelopes, in units of their prior sd about typical values.
    """

    gpds: tuple[str, ...]
    plus: bool
    by_flavour: bool

    @property
    def num_shifts(self) -> int:
        return len(self.gpds) * len(_ENVELOPE) + 1 + self._has_inner * len(_INNER_ENVELOPE)

    @property
    def _has_inner(self) -> bool:
        return self.plus and self.gpds != ("Ht",)

    def rows(self, wanted: Functionals, channel: Channel) -> Rows:
        flavours = wanted.t.new_ones(len(wanted), 1)
        if self.by_flavour:
            weights = flavours.new_tensor([_FLAVOUR_SIZES, FLAVOURS[channel.flavour]])
            flavours = flavours * weights.prod(0)
        in_t = _smooth_modes(wanted.t / (wanted.t - 1), *_IN_T)
        in_Q2 = _smooth_modes(((wanted.Q2 / 4).log() / 1.5).sigmoid(), *_IN_Q2)
        return Rows(
            Shapes(_CENTRES, _ORDERS, self.plus, channel.axial).of(wanted),
            shadow_modes(wanted),
            _kron_rows(flavours, _kron_rows(in_t, in_Q2)),
            wanted.t,
            wanted.Q2,
            torch.full((len(wanted),), self.gpds.index(channel.gpd)),
        )

    def no_rows(self) -> Rows:
        nowhere = Functionals(torch.arange(0), *torch.zeros(4, 0, dtype=torch.float64))
        return self.rows(nowhere, Channel(self.gpds[0], plus=self.plus))

    def _envelopes(self, shifts: Tensor) -> Tensor:
        typical, spread = shifts.new_tensor(list(_ENVELOPE.values())).T
        typical = typical.repeat(len(self.gpds), 1)
        for row, gpd in zip(typical, self.gpds, strict=True):
            if not self.plus or gpd.endswith("t"):
                row[1] = _VALENCE_INTERCEPT
            if gpd.startswith("E"):
                row[2] = _FLIP_LOG_FALLOFF
            if gpd == "Et":
                row[0] = _ET_LOG_SIZE
        return typical + spread * shifts[: typical.numel()].view_as(typical)

    def features(self, rows: Rows, shifts: Tensor, gains: Tensor, level: float = 1.0) -> Tensor:
        """Rows in terms of the modes in β and α of each GPD, and then of those in |x| < ξ.

        Args:
            gains: a further factor on each GPD.
            level: the sd of the envelope's own coefficient.
        """
        envelopes = self._envelopes(shifts)
        log_size, intercept, log_falloff, regge_slope, slope, growth = envelopes[..., None].unbind(
            1
        )
        at_rest = log_size + (1 - intercept) * _LOG_BETA + (log_falloff.exp() + 1) * _LOG_REST
        tau, log_Q2, own = -(1 - rows.t[:, None]).log(), (rows.Q2[:, None] / 4).log(), rows.gpd
        logs = at_rest[own] + (slope - regge_slope * _LOG_BETA)[own] * tau + growth[own] * log_Q2
        sized = rows.shapes[:, :-3].unflatten(1, (len(_ORDERS), -1)) * logs.exp()[:, None]
        modes = sized.flatten(1) @ _shape_modes()
        momenta = SPACING * (logs + _LOG_BETA).exp().sum(1, keepdim=True)
        tail = (_HARD_TAIL_SPREAD * shifts[envelopes.numel()]).exp() * _hard_tail_modes()
        floor = torch.cat([rows.shapes[:, :-3] @ tail, _SHADOW_SD * rows.shadows], 1)
        modes = torch.cat([level * modes[:, :1], modes[:, 1:], momenta * floor], 1)
        columns = [modes * gain * (own == index)[:, None] for index, gain in enumerate(gains)]
        if self._has_inner:
            typical, spread = shifts.new_tensor(list(_INNER_ENVELOPE.values())).T
            inner_log_size, inner_slope = typical + spread * shifts[-2:]
            size = torch.exp(inner_log_size + inner_slope * tau + growth[0] * log_Q2)
            if self.gpds == ("Et",):
                size = size / (_PION_MASS2 - rows.t[:, None])
            else:
                # The D-term is sized by H's momentum fraction, and enters E with the other sign.
                momentum = SPACING * (at_rest[0] + _LOG_BETA).exp().sum()
                size = size * gains[0] * momentum * (1 - 2 * own[:, None])
            columns.append(rows.shapes[:, -3:] * size * size.new_tensor(_INNER_SD))
        return torch.cat(columns, 1)

    def design(self, rows: Rows, shifts: Tensor, gains: Tensor) -> Tensor:
        """Rows that are linear in the standard normal coefficients."""
        return _kron_rows(self.features(rows, shifts, gains), rows.smooth)

    def envelope_columns(self, rows: Rows, features: Tensor) -> Tensor:
        """The design's columns for each GPD's bare envelope: shape (row, GPD, light flavour)."""
        flavours = rows.smooth[:, :: _IN_T[2] * _IN_Q2[2]][:, :2]
        own = features[:, :: (features.shape[1] - 3 * self._has_inner) // len(self.gpds)]
        own = own[:, : len(self.gpds)]
        return own[:, :, None] * flavours[:, None]
