"""What a detector makes of the bilinears, from an accepted Monte Carlo sample.

For any functions f of the reconstructed event, the sum of f over the data has mean M c, with
M = Σ_MC weight · f(reconstructed) g(true)ᵀ. That is exact for acceptance and resolution alike.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.intensity import TERMS, Events, basis
from sbi_vm.simulators.vector_meson.runs import Columns, Run

__all__ = ["Folded", "Response", "Summary"]

_CHUNK = 4096  # rows whose basis functions stay in the cache


def _reversal_classes(tier: Tier) -> Tensor:
    """For each basis function: 1 if it is odd in the helicity, plus 2 if odd in the spin."""
    terms = TERMS[: tier.num_bilinears]
    return torch.tensor([(term.photon in "378") + 2 * (term.target != "u") for term in terms])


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
        for rows in _chunks(len(events)):
            total += (self(events[rows]) * weight[rows]).sum(1)
        return total


@dataclass(frozen=True)
class Folded:
    """The mean of a summary is `matrix @ c`. The covariances hold at one c.

    `unsmeared_matrix` has g(reconstructed) in place of g(true), and is zero unless asked for.
    """

    matrix: Tensor
    unsmeared_matrix: Tensor
    poisson_covariance: Tensor
    mc_covariance: Tensor


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))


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
        unknown_helicity: float = 0.0,
        unknown_spin: float = 0.0,
    ) -> "Response":
        """A response with equal luminosity in the ± states, and given fractions in the 0 states."""
        mc = {name: mc[name] for name in mc if name not in ("helicity", "target_spin")}
        signs = torch.tensor([1.0, -1.0, 0.0])
        helicity, spin = (
            torch.tensor([(1 - unknown) / 2, (1 - unknown) / 2, unknown])
            for unknown in (unknown_helicity, 1.0 if run.target == "unpolarized" else unknown_spin)
        )
        shares = torch.outer(helicity, spin).flatten()
        return cls(
            tier,
            run.events(mc),
            run.events(mc, "_true"),
            luminosity * mc["weight"],
            torch.cartesian_prod(signs, signs)[shares > 0],
            shares[shares > 0],
        )

    def __len__(self) -> int:
        return len(self.weight)

    def thinned(self, max_rows: int) -> "Response":
        """A fixed random subsample with the same total weight."""
        if len(self) <= max_rows:
            return self
        rows = torch.randint(len(self), (max_rows,), generator=torch.Generator().manual_seed(0))
        weight = self.weight[rows] * (self.weight.sum() / self.weight[rows].sum())
        return replace(
            self, reconstructed=self.reconstructed[rows], true=self.true[rows], weight=weight
        )

    @cached_property
    def _class_signs(self) -> Tensor:
        helicity, spin = self.states.T
        return torch.stack([torch.ones_like(spin), helicity, spin, helicity * spin], 1)

    @cached_property
    def _classes(self) -> Tensor:
        return _reversal_classes(self.tier)

    @cached_property
    def _signs(self) -> Tensor:
        """The factor that takes each basis function (column) to each state (row)."""
        return self._class_signs[:, self._classes]

    @cached_property
    def yields(self) -> Tensor:
        """The expected number of events is `yields @ c`."""
        return Summary(self.tier).total(self.true, self.weight) * (self.shares @ self._signs)

    def _outer(
        self, left: Tensor, left_classes: Tensor, right: Tensor, right_classes: Tensor, by: Tensor
    ) -> Tensor:
        """Σ over states and rows of by · left rightᵀ, at the cost of a single state."""
        total = left.new_empty(len(left), len(right))
        for reversal in left_classes.unique():
            weights = (self._class_signs * self._class_signs[:, reversal, None]).T @ by
            chosen = left_classes == reversal
            total[chosen] = left[chosen] @ weights.index_select(0, right_classes).mul_(right).T
        return total

    def fold(self, summary: Summary, c: Tensor, unsmeared: bool = False) -> Folded:
        """The mean of Σ f over the data, and its covariance when the bilinears are c."""
        size, classes = len(summary.indices), self._classes[summary.indices]
        matrix = torch.zeros(size, len(c), dtype=torch.float64)
        squared, poisson, finite_mc = torch.zeros(3, size, size, dtype=torch.float64)
        for rows in _chunks(len(self)):
            f, g = summary.numerators(self.reconstructed[rows]), basis(self.true[rows], self.tier)
            weight = self.shares[:, None] * self.weight[rows]
            divisor = (
                1.0 if summary.reference is None else (self._signs * summary.reference.to(f)) @ f
            )
            weighted_yield = weight * ((self._signs * c.to(g)) @ g) / divisor
            matrix += self._outer(f, classes, g, self._classes, weight / divisor)
            poisson += self._outer(f, classes, f, classes, weighted_yield / divisor)
            if unsmeared:
                squared += self._outer(f, classes, f, classes, weight / divisor)
            # A row's states fluctuate together.
            contribution = (self._signs[:, summary.indices].T @ weighted_yield).mul_(f)
            finite_mc += contribution @ contribution.T
        return Folded(matrix, squared, poisson, finite_mc)

    def regression_moments(self) -> tuple[Tensor, Tensor]:
        """Σ weight · g(reconstructed) times g(true)ᵀ, and times g(reconstructed)ᵀ."""
        size, classes = self.tier.num_bilinears, self._classes
        crossed, squared = torch.zeros(2, size, size, dtype=torch.float64)
        for rows in _chunks(len(self)):
            f, g = basis(self.reconstructed[rows], self.tier), basis(self.true[rows], self.tier)
            weight = self.shares[:, None] * self.weight[rows]
            crossed += self._outer(f, classes, g, classes, weight)
            squared += self._outer(f, classes, f, classes, weight)
        return crossed, squared

    def second_moments(self, summary: Summary) -> Tensor:
        """The Poisson covariance for each bilinear in turn, of a summary with no reference."""
        size, classes = len(summary.indices), self._classes[summary.indices]
        moments = torch.zeros(self.tier.num_bilinears, size, size, dtype=torch.float64)
        for rows in _chunks(len(self)):
            f, g = summary(self.reconstructed[rows]), basis(self.true[rows], self.tier)
            for j in g.any(1).nonzero()[:, 0]:
                by = torch.outer(self.shares * self._signs[:, j], self.weight[rows] * g[j])
                moments[j] += self._outer(f, classes, f, classes, by)
        return moments
