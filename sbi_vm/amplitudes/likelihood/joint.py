"""All bins in one model, and each bin's likelihood with everything else integrated out.

The nuisances enter linearly, so the integral is Gaussian. A scale error is common to all bins:
each bin takes as its prior what the others have found.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.density import Likelihood, Term
from sbi_vm.amplitudes.likelihood.migration import Unfolded, unfold
from sbi_vm.amplitudes.likelihood.polarization import Factors
from sbi_vm.amplitudes.likelihood.sums import BinSums
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column

__all__ = ["Conditional", "Marginal", "marginalize"]

# Measurements whose noise the nuisances' wide priors exceed this much test nothing.
_SWAMPED = 5.0


class Conditional(NamedTuple):
    """A Gaussian whose mean is `offset` + `slope` y, given the amplitudes."""

    offset: Tensor
    slope: Tensor
    covariance: Tensor

    def mean(self, y: Tensor) -> Tensor:
        return self.offset[:, None] + self.slope @ y

    def sample(self, y: Tensor) -> Tensor:
        variances, axes = torch.linalg.eigh(self.covariance)
        noise = torch.randn(len(variances), y.shape[1], dtype=torch.float64)
        return self.mean(y) + (axes * variances.clamp(min=0).sqrt()) @ noise


@dataclass(frozen=True)
class Marginal:
    """One bin within the joint model.

    Attributes:
        sums: with `problem` free of the other bins' events.
        parameters: the mean changes of all the bin's parameters are this matrix times (y, 1).
        scale_errors: all of the analysis's, in units of their sizes.
        scale_shifts: how the likelihood's measurements follow their independent combinations.
        average: the bilinears' mean over the bin, if it has edges in Q², x_B or t.
        neighbours: the covariance of the likelihood's measurements with those of other bins.
        replicates: the change of those measurements in each bootstrap replicate.
    """

    sums: BinSums
    likelihood: Likelihood
    parameters: Tensor
    scale_errors: Conditional
    scale_shifts: Tensor
    average: Conditional | None
    neighbours: dict[int, Tensor]
    replicates: Tensor

    def at(self, y: Tensor) -> Tensor:
        """The mean changes of the parameters, for each column of y."""
        return self.parameters[:, :-1] @ y + self.parameters[:, -1:]

    def residuals(self, rows: slice, y: Tensor) -> Tensor:
        """Of some rows of the problem, for each column of y."""
        problem = self.sums.problem
        return problem.residual[rows, None] - problem.jacobian[rows] @ self.at(y)


class _Integrated:
    """A bin with its own nuisances integrated out, and the scale errors not yet."""

    def __init__(self, sums: BinSums, unfolded: Unfolded, names: list[str]) -> None:
        # A copy leaves the cached solution behind, which is larger than the problem.
        problem, size = replace(unfolded.problem), len(sums.reference)
        self.sums, self.problem = replace(sums, problem=problem), problem
        self.local = torch.arange(len(problem.width)) >= size
        self.local[list(sums.shared.values())] = False
        self.placed = torch.zeros(len(problem.width), len(names), dtype=torch.float64)
        for name, column in sums.shared.items():
            self.placed[column, names.index(name)] = 1
        self.white = problem.whitener(self.local, unfolded.noise)
        self.jacobian = self.white @ problem.jacobian[: problem.fitted]
        centred = problem.residual - problem.jacobian @ problem.mean
        self.residual = self.white @ centred[: problem.fitted]
        # The triangle has conditioned the last rows on the auxiliary ones.
        self.main = slice(sums.auxiliary, None)
        self.by_errors = self.jacobian[self.main] @ self.placed

    def likelihood(self, observed: Tensor, design: Tensor) -> Likelihood:
        sums, statistical = self.sums, self.white[self.main, self.main]
        swamped = int((torch.linalg.svdvals(statistical) ** -2 > 1 + _SWAMPED).sum())
        return Likelihood(
            sums.model.tier,
            sums.scale,
            observed,
            design,
            sums.reference,
            sums.norm,
            unmeasured=swamped,
        )

    def peak(self, likelihood: Likelihood) -> tuple[Tensor, Tensor]:
        """The maximum near the first fit, in the sampler's layout and as y."""
        likelihood, tier = (
            likelihood if self.sums.absolute else likelihood.pinned(),
            likelihood.tier,
        )
        start = likelihood.columns_of(
            likelihood.scale * tier.parameters(self.sums.amplitudes[None])
        )
        best, _ = likelihood.maximize(start, 10)
        return best, likelihood.deviation(bilinears_by_column(best, tier))[:, 0]

    def _factors(self, mean: Tensor, root: Tensor) -> Factors:
        sums, size = self.sums, len(self.sums.reference)
        growth = torch.zeros(*self.by_errors.shape, size, dtype=torch.float64)
        to_shape = torch.eye(size) - torch.outer(sums.reference, sums.norm)
        for name, matrix in sums.growth.items():
            growth[:, self.placed[sums.shared[name]].argmax()] = (
                self.white[self.main] @ matrix @ to_shape
            )
        design = self.jacobian[self.main, :size]
        return Factors(self.residual[self.main], design, self.by_errors, growth, mean, root)

    def evidence(self) -> tuple[Tensor, Tensor]:
        """The precision and the information that the bin has of the scale errors."""
        shifts, observed = self.by_errors, self.residual[self.main]
        design = self.jacobian[self.main, : len(self.sums.reference)]
        if not shifts.any():
            return shifts.T @ shifts, shifts.T @ observed
        white = _whitener(shifts)
        alone = self.likelihood(white @ observed, white @ design)
        best, y = self.peak(alone)
        # Amplitudes move freely along their surface. Its curvature lets them leave the tangent
        # plane too, by about as much as the data's errors.
        off_plane = torch.linalg.svd(design, full_matrices=False).U
        free = torch.cat([design @ alone.tangents(best.T)[0].T, off_plane], 1)
        white = _whitener(free)
        return (white @ shifts).T @ white @ shifts, (white @ shifts).T @ white @ (
            observed - design @ y
        )

    def marginal(
        self, precision: Tensor, information: Tensor, joint_root: Tensor
    ) -> tuple[Marginal, Tensor]:
        """Given what the other bins and the priors say of the scale errors; and its whitener."""
        sums, problem, size = self.sums, self.problem, len(self.sums.reference)
        prior = torch.linalg.inv(precision)
        mean, shifts = prior @ information, self.by_errors
        white = _whitener(shifts @ torch.linalg.cholesky(prior))
        observed = white @ (self.residual[self.main] - shifts @ mean)
        likelihood = self.likelihood(observed, white @ self.jacobian[self.main, :size])
        terms: list[Term] = [sums.unbinned.skew(likelihood, self.peak(likelihood)[1])]
        if sums.growth:
            terms.append(self._factors(mean, torch.linalg.cholesky(prior)))
        likelihood = replace(likelihood, terms=tuple(terms))

        gain = prior @ (white @ shifts).T
        errors = Conditional(
            mean + gain @ observed, -gain @ likelihood.design, prior - gain @ white @ shifts @ prior
        )
        # Every parameter, as a matrix that acts on (y, 1).
        known = self.placed @ torch.column_stack([errors.slope, errors.offset])
        known[:size, :size] = torch.eye(size)
        left = -self.jacobian @ known
        left[:, -1] += self.residual
        spread = self.local * problem.width**2
        follow = spread[:, None] * self.jacobian.T
        parameters = known + follow @ left
        parameters[:, -1] += problem.mean

        average = None
        if ranges := _ranges(sums.kinematics, sums.model.names):
            value, by_model = sums.model.mean_over(*sums.model.nodes(ranges), sums.reference)
            by = torch.nn.functional.pad(by_model, (0, len(spread) - by_model.shape[1]))
            covariance = (by * spread) @ by.T - (by @ follow) @ (by @ follow).T
            average = Conditional(
                value + by @ parameters[:, -1], by @ parameters[:, :-1], covariance
            )
        total = torch.nn.functional.pad(white @ self.white[self.main], (0, 0, 0, not sums.absolute))
        marginal = Marginal(
            sums,
            likelihood if sums.absolute else likelihood.pinned(),
            parameters,
            errors,
            total @ problem.jacobian[: problem.fitted] @ self.placed @ joint_root,
            average,
            {},
            total @ sums.replicates,
        )
        return marginal, total


def _whitener(shifts: Tensor) -> Tensor:
    """For standard normal rows that also move along each column of `shifts`."""
    identity = torch.eye(len(shifts), dtype=torch.float64)
    factor = torch.linalg.cholesky(identity + shifts @ shifts.T)
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def _ranges(
    kinematics: Mapping[str, float], names: tuple[str, ...]
) -> dict[str, tuple[float, float]]:
    ranges = {}
    for key in ("Q2", "xB", "t", "minus_t"):
        name = key.removeprefix("minus_")
        if name in names and f"{key}_low" in kinematics:
            low, high = (abs(kinematics[f"{key}_{end}"]) for end in ("low", "high"))
            ranges[name] = (-low, -high) if name == "t" else (low, high)
    return ranges


def marginalize(bins: Mapping[int, BinSums]) -> tuple[dict[int, Marginal], list[str]]:
    """Each bin's part of the joint model, and the names of the scale errors."""
    names = list(dict.fromkeys(name for bin_ in bins.values() for name in bin_.shared))
    unfolded = unfold(bins)
    parts = {number: _Integrated(bin_, unfolded[number], names) for number, bin_ in bins.items()}
    evidence = {number: part.evidence() for number, part in parts.items()}
    precision, information = (torch.stack(x).sum(0) for x in zip(*evidence.values(), strict=True))
    precision += torch.eye(len(names))
    root = torch.linalg.cholesky(torch.linalg.inv(precision))
    found = {
        number: parts.pop(number).marginal(precision - own[0], information - own[1], root)
        for number, own in evidence.items()
    }
    for number, (marginal, white) in found.items():
        for other, (sums, gain) in unfolded[number].cross.items():
            theirs, their_white = found[other]
            part = (white @ sums) @ (gain @ their_white.T)
            marginal.neighbours[other] = marginal.neighbours.get(other, 0) + part
            theirs.neighbours[number] = theirs.neighbours.get(number, 0) + part.T
    return {number: marginal for number, (marginal, _) in found.items()}, names
