"""What a detector makes of the bilinears, from an accepted Monte Carlo sample.

For any functions f of the reconstructed event, the sum of f over the data has mean M c, with
M = Σ_MC weight · f(reconstructed) g(true)ᵀ. That is exact for acceptance and resolution alike.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.intensity import TERMS, Events, basis, row_chunks
from sbi_vm.simulators.vector_meson.runs import Columns, Run

__all__ = [
    "Folded",
    "Response",
    "Shares",
    "Summary",
    "equal_shares",
    "reversal_classes",
    "whitener",
]

# The luminosity of each (helicity, spin), in any unit.
Shares = Mapping[tuple[int, int], float]

# Directions below this eigenvalue of the correlation matrix are rounding error, or nearly so.
_EIGENVALUE_CUT = 1e-4


def whitener(covariance: Tensor) -> Tensor:
    """A matrix B with B C Bᵀ = 1 that drops the directions in which C is nearly singular."""
    variance = covariance.diagonal()
    scale = torch.where(variance > 1e-12 * variance.max(), variance.rsqrt(), 0)
    values, vectors = torch.linalg.eigh(covariance * scale * scale[:, None])
    kept = values > _EIGENVALUE_CUT
    return (vectors[:, kept] / values[kept].sqrt()).T * scale


def reversal_classes(tier: Tier) -> Tensor:
    """For each basis function: 1 if it is odd in the helicity, plus 2 if odd in the spin."""
    terms = TERMS[: tier.num_bilinears]
    return torch.tensor([(term.photon in "378") + 2 * (term.target != "u") for term in terms])


def _runs(classes: Tensor) -> list[tuple[int, slice]]:
    """Each stretch of equal classes, with its class."""
    found, start = [], 0
    for reversal, members in groupby(classes.tolist()):
        found.append((reversal, slice(start, start := start + len(list(members)))))
    return found


@dataclass(frozen=True)
class Summary:
    """The functions f that are summed over events: g itself, unless one of the options is set.

    Attributes:
        reference: bilinears of a positive intensity. Then f = g/W, the optimal observables.
        angles_only: the paper's moments, 4πg without its dependence on ε. The first is f = 1.
    """

    tier: Tier
    reference: Tensor | None = None
    angles_only: bool = False

    @cached_property
    def indices(self) -> Tensor:
        terms = enumerate(TERMS[: self.tier.num_bilinears])
        return torch.tensor([j for j, t in terms if not (self.angles_only and t.photon == "4")])

    def numerators(self, events: Events) -> Tensor:
        if not self.angles_only:
            return basis(events, self.tier)
        fixed = replace(events, epsilon=torch.full_like(events.epsilon, 0.5))
        return 4 * torch.pi * basis(fixed, self.tier)[self.indices]

    def __call__(self, events: Events) -> Tensor:
        """f, with the events along the last axis."""
        f = self.numerators(events)
        return f if self.reference is None else f / (self.reference.to(f) @ f)

    def total(self, events: Events, weight: Tensor) -> Tensor:
        """Σ weight · f."""
        total = torch.zeros(len(self.indices), dtype=torch.float64)
        for rows in row_chunks(len(events)):
            total += self(events[rows]).mul_(weight[rows]).sum(1)
        return total


@dataclass(frozen=True)
class Folded:
    """The mean of a summary is `matrix @ c`. The covariance holds at one c."""

    matrix: Tensor
    poisson_covariance: Tensor


def equal_shares(run: Run, unknown_helicity: float = 0.0, unknown_spin: float = 0.0) -> Shares:
    """Equal luminosity in the ± states, with given fractions in the 0 states."""
    helicities, spins = (
        {1: (1 - unknown) / 2, -1: (1 - unknown) / 2, 0: unknown}
        for unknown in (unknown_helicity, 1.0 if run.target == "unpolarized" else unknown_spin)
    )
    return {(h, s): a * b for h, a in helicities.items() for s, b in spins.items() if a * b > 0}


@dataclass(frozen=True)
class Response:
    """Accepted Monte Carlo rows. Each row stands for every helicity and spin state.

    Attributes:
        reconstructed, true: the rows, in the +1 states.
        weight: luminosity × MC weight, so that the expected yield is Σ weight · W(true).
        states: (helicity, spin) pairs.
        shares: the fraction of the luminosity in each state.
    """

    tier: Tier
    reconstructed: Events
    true: Events
    weight: Tensor
    states: Tensor
    shares: Tensor

    @classmethod
    def from_monte_carlo(
        cls,
        mc: Columns,
        run: Run,
        tier: Tier,
        luminosity: float = 1.0,
        shares: Shares | None = None,
    ) -> "Response":
        """By default the luminosity is shared equally among the states."""
        mc = {name: mc[name] for name in mc if name not in ("helicity", "target_spin")}
        shares = shares or equal_shares(run)
        return cls(
            tier,
            run.events(mc),
            run.events(mc, "_true"),
            luminosity * mc["weight"],
            torch.tensor(list(shares), dtype=torch.float32),
            torch.tensor(list(shares.values())) / sum(shares.values()),
        )

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, rows: slice | Tensor) -> "Response":
        chosen = self.reconstructed[rows], self.true[rows], self.weight[rows]
        return Response(self.tier, *chosen, self.states, self.shares)

    def thinned(self, max_rows: int) -> "Response":
        """A fixed random subsample with the same total weight."""
        if len(self) <= max_rows:
            return self
        offsets = torch.rand(max_rows, generator=torch.Generator().manual_seed(0)).double()
        part = self[((torch.arange(max_rows) + offsets) * (len(self) / max_rows)).long()]
        return replace(part, weight=part.weight * (self.weight.sum() / part.weight.sum()))

    def in_random_states(self) -> tuple[Events, Events]:
        """The reconstructed and true rows, each in one state, chosen by its luminosity."""
        chosen = torch.searchsorted(self.shares.cumsum(0)[:-1], torch.rand(len(self)))
        helicity, spin = self.states[chosen].T
        return self.reconstructed.in_states(helicity, spin), self.true.in_states(helicity, spin)

    @cached_property
    def _class_signs(self) -> Tensor:
        helicity, spin = self.states.T
        return torch.stack([torch.ones_like(spin), helicity, spin, helicity * spin], 1)

    @cached_property
    def _classes(self) -> Tensor:
        return reversal_classes(self.tier)

    @cached_property
    def signs(self) -> Tensor:
        """The factor that takes each basis function (column) to each state (row)."""
        return self._class_signs[:, self._classes]

    @cached_property
    def yields(self) -> Tensor:
        """The expected number of events is `yields @ c`."""
        return Summary(self.tier).total(self.true, self.weight) * (self.shares @ self.signs)

    def _outer(
        self, left: Tensor, left_classes: Tensor, right: Tensor, right_classes: Tensor, by: Tensor
    ) -> Tensor:
        """Σ over states and rows of by · left rightᵀ, at the cost of a single state."""
        total, weighted = left.new_empty(len(left), len(right)), torch.empty_like(right)
        current, right_runs = None, _runs(right_classes)
        for reversal, rows in sorted(_runs(left_classes), key=lambda run: run[0]):
            if reversal != current:
                current = reversal
                weights = (self._class_signs * self._class_signs[:, reversal, None]).T @ by
                for other, columns in right_runs:
                    torch.mul(right[columns], weights[other], out=weighted[columns])
            torch.mm(left[rows], weighted.T, out=total[rows])
        return total

    def fold(self, summary: Summary, c: Tensor) -> Folded:
        """The mean of Σ f over the data, and its covariance when the bilinears are c."""
        size, classes = len(summary.indices), self._classes[summary.indices]
        matrix = torch.zeros(size, len(c), dtype=torch.float64)
        poisson = torch.zeros(size, size, dtype=torch.float64)
        for rows in row_chunks(len(self)):
            f, g = summary.numerators(self.reconstructed[rows]), basis(self.true[rows], self.tier)
            divisor = (
                1.0 if summary.reference is None else (self.signs * summary.reference.to(f)) @ f
            )
            weight = self.shares[:, None] * self.weight[rows] / divisor
            matrix += self._outer(f, classes, g, self._classes, weight)
            if c.any():
                weighted_yield = weight * ((self.signs * c.to(g)) @ g)
                poisson += self._outer(f, classes, f, classes, weighted_yield / divisor)
        return Folded(matrix, poisson)

    def second_moments(self, summary: Summary) -> Tensor:
        """The Poisson covariance for each bilinear in turn, of a summary with no reference."""
        size, classes = len(summary.indices), self._classes[summary.indices]
        moments = torch.zeros(self.tier.num_bilinears, size, size, dtype=torch.float64)
        for rows in row_chunks(len(self)):
            f, g = summary(self.reconstructed[rows]), basis(self.true[rows], self.tier)
            for j in g.any(1).nonzero()[:, 0]:
                by = torch.outer(self.shares * self.signs[:, j], self.weight[rows] * g[j])
                moments[j] += self._outer(f, classes, f, classes, by)
        return moments
