"""Events that were generated in one bin and reconstructed in another.

A bin's own model reaches beyond its edges. The rows from each neighbour get a further term, the
step from that model to the neighbour's at their mean true kinematics. All bins are solved together.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.linear import Linear
from sbi_vm.amplitudes.likelihood.sums import BinSums
from sbi_vm.errors import InputError

__all__ = ["Unfolded", "unfold"]

_MOST_SWEEPS, _TOLERANCE = 200, 0.01  # the latter in σ


class Unfolded(NamedTuple):
    """A bin's problem with the others at their joint solution.

    Attributes:
        noise: the covariance of its fitted rows, which now holds the neighbours' errors.
        cross: their covariance with each neighbour's, as two factors to be multiplied.
    """

    problem: Linear
    noise: Tensor | None
    cross: dict[int, tuple[Tensor, Tensor]]


class _Link(NamedTuple):
    """The sums gain `sums` @ `source` @ the neighbour's parameters."""

    sums: Tensor
    source: Tensor


def _seen_at(bin_: BinSums, point: Tensor) -> tuple[Tensor, Tensor]:
    """The bilinears that a bin's runs see at a point, and their derivatives."""
    value, jacobian = bin_.model.mean_over(point, torch.ones(1), bin_.reference)
    total = bin_.scaling * (bin_.norm @ value)
    total[:, : jacobian.shape[1]] += jacobian
    return value, total


def _linked(bin_: BinSums, bins: Mapping[int, BinSums]) -> tuple[Linear, dict[int, _Link]]:
    residual, jacobian, links = bin_.problem.residual, bin_.problem.jacobian, {}
    for number, feed in bin_.feeds.items():
        other = bins.get(number)
        levels = {run.number: run.level for run in other.runs} if other else {}
        common = [run for run in bin_.runs if run.number in levels]
        if not (other and common and other.model.names == bin_.model.names):
            continue
        counts = [abs(float(run.view.observed[-1])) + 1e-9 for run in common]
        ratio = np.exp(
            np.average([levels[run.number] - run.level for run in common], weights=counts)
        )
        (own, by_own), (theirs, by_theirs) = _seen_at(bin_, feed.point), _seen_at(other, feed.point)
        # The rows' weights already hold this bin's envelope.
        sums = feed.jacobian / (bin_.norm @ own)
        residual, jacobian = residual - sums @ (ratio * theirs - own), jacobian - sums @ by_own
        links[number] = _Link(sums, ratio * by_theirs)
    return replace(bin_.problem, residual=residual, jacobian=jacobian), links


def unfold(bins: Mapping[int, BinSums]) -> dict[int, Unfolded]:
    """Solve by Gauss and Seidel's method, in a time that is linear in the number of bins."""
    linked = {number: _linked(bin_, bins) for number, bin_ in bins.items()}
    problems = {number: problem for number, (problem, _) in linked.items()}
    links = {number: found for number, (_, found) in linked.items() if found}
    solutions = {other: bins[other].problem.solution for found in links.values() for other in found}
    fed = {number: 0 * problems[number].residual for number in links}
    for _ in range(_MOST_SWEEPS):
        changes = {}
        for number, found in links.items():
            parts = [link.sums @ (link.source @ solutions[other]) for other, link in found.items()]
            problem, total = problems[number], torch.stack(parts).sum(0)
            changes[number] = float((total - fed[number])[: problem.fitted].norm())
            fed[number] = total
            solutions[number] = problem.solution - problem.gain @ total[: problem.fitted]
        if max(changes.values(), default=0) < _TOLERANCE:
            break
    else:
        raise InputError(
            f"Bin {max(changes, key=changes.__getitem__)} cannot be told from its neighbours: most "
            "of its MC was generated in other bins. Make the bins wider than the resolution."
        )

    def factors(number: int, other: int) -> tuple[Tensor, Tensor]:
        """Their product is how a bin's rows follow the noise in another's."""
        link = links[number][other]
        return link.sums[: problems[number].fitted], link.source @ problems[other].gain

    unfolded = {number: Unfolded(problem, None, {}) for number, problem in problems.items()}
    for number, found in links.items():
        problem, cross = problems[number], {}
        noise = echo = torch.eye(problem.fitted, dtype=torch.float64)
        for other, link in found.items():
            sums, gain = factors(number, other)
            noise = (
                noise + sums @ (link.source @ problems[other].covariance @ link.source.T) @ sums.T
            )
            cross[other] = -sums, gain
            if number in links.get(other, ()):
                back, own_gain = factors(other, number)
                echo = echo - sums @ (gain @ back) @ own_gain
        # A bin's own noise comes back to it through its neighbours' estimates.
        noise = torch.linalg.solve(echo, torch.linalg.solve(echo, noise).T)
        cleaned = replace(problem, residual=problem.residual - fed[number])
        unfolded[number] = Unfolded(cleaned, (noise + noise.T) / 2, cross)
    return unfolded
