"""What the data say about the envelopes, and about each data set's errors and normalization."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy.linalg import hadamard
from torch import Tensor

from sbi_vm.gpd.data import GPDData
from sbi_vm.gpd.prior import Rows, SectorPrior
from sbi_vm.optimize import minimize
from sbi_vm.simulators.gpd.operators import Kind

__all__ = ["Calibration", "Envelopes", "fit_hyperparameters"]

_MOST_ROWS = 320
_MEMBERS = 16
_BOUND, _STEP = 4.0, 1e-3
# The envelope's own coefficient may be this much larger than the freedom around it. Otherwise
# data that are smoother than the prior would distort the envelope, to save on that freedom.
_LEVEL = 3.0
# ln(error factor) has an exponential prior of this rate, on (0, 2 × _BOUND).
_ERROR_RATE = 3.0
# The evidence takes the simplest envelope that fits, and is too sure of it where no datum reaches.
# So the freedom is enlarged by the least of these factors, over the kinds of data on a GPD. CFFs do
# not show large x, and real parts not even the size: Im ∝ 1/ξ gives a Re that a D-term cancels.
_GAINS = {int(Kind.REAL): 4.0, int(Kind.IMAGINARY): 1.8}


class Envelopes(NamedTuple):
    """The `shifts` and `gains` of a `SectorPrior`."""

    shifts: Tensor
    gains: Tensor


@dataclass(frozen=True)
class Calibration:
    """For each data set: data = normalization × prediction, with errors × `error_factors`.

    Attributes:
        covariance: of the logarithms of the normalizations.
    """

    error_factors: Tensor
    normalizations: Tensor
    covariance: Tensor


def _thinned(data: GPDData) -> Tensor:
    """A mask of at most `_MOST_ROWS` rows, in which small data sets and channels stay whole."""
    groups = data.dataset * len(data.channels) + data.channel
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    rank = torch.empty_like(order)
    for group in groups.unique():
        rows = order[groups[order] == group]
        rank[rows] = torch.arange(len(rows))
    return rank.argsort(stable=True).argsort() < _MOST_ROWS


class _Evidence:
    """The marginal likelihood of a vector of envelope shifts, normalizations and error factors.

    That of a data set that measures a function is averaged over its replicas, so that the
    envelope describes them all.
    """

    def __init__(self, prior: SectorPrior, data: GPDData, rows: Rows) -> None:
        kept = _thinned(data)
        self._prior, self._rows, data = prior, rows[kept], data.select(kept)
        self._dataset, self._weights = data.dataset, data.weighting.dense()
        self._norm_errors = data.values.new_tensor([s.normalization_error for s in data.datasets])
        self._values = data.values
        self._second_moment = torch.outer(data.values, data.values) + data.spread @ data.spread.T
        self._smooth_kernel = self._rows.smooth @ self._rows.smooth.T
        self._ones = data.values.new_ones(len(prior.gpds))
        self._unseen_size = self._ones.clone()
        for gpd in self._rows.gpd.unique():
            kinds = data.functionals.kind[self._rows.gpd == gpd].unique().tolist()
            self._unseen_size[gpd] = min(_GAINS.get(kind, 1.0) for kind in kinds)
        self.sizes = [prior.num_shifts, len(data.datasets), len(data.datasets)]

    def scales(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The normalizations and the error factors."""
        _, norms, errors = vector.split(self.sizes)
        return (self._norm_errors * norms).exp(), (errors + _BOUND).exp()

    def _features(self, vector: Tensor) -> Tensor:
        found = self._prior.features(self._rows, vector[: self.sizes[0]], self._ones, _LEVEL)
        return found * self.scales(vector)[0][self._dataset, None]

    def _covariance(self, vector: Tensor) -> Tensor:
        features, factors = self._features(vector), self.scales(vector)[1][self._dataset]
        kernel = features @ features.T * self._smooth_kernel
        return kernel + 1e-11 * kernel.diag().diag() + self._weights * torch.outer(factors, factors)

    def cost(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """−ln(evidence × prior), and its gradient."""
        with torch.enable_grad():
            covariance = self._covariance(vector.requires_grad_())
            shifts, norms, errors = vector.split(self.sizes)
            penalty = (shifts @ shifts + norms @ norms) / 2 + _ERROR_RATE * errors.sum()
            factor = torch.linalg.cholesky(covariance.detach())
            inverse = torch.cholesky_inverse(factor)
            solved = inverse @ self._second_moment
            slope = (inverse - solved @ inverse) / 2
            (gradient,) = torch.autograd.grad((slope * covariance).sum() + penalty, vector)
        return factor.diag().log().sum() + solved.trace() / 2 + penalty.detach(), gradient

    def uncertainty(self, best: Tensor) -> Tensor:
        """The covariance of the shifts and the log normalizations, from the cost's curvature.

        Where the cost is flatter than the prior, the prior's curvature stands in.
        """
        units = torch.cat([best.new_ones(self.sizes[0]), self._norm_errors])
        free, centre = units.nonzero()[:, 0], self.cost(best.clone())[1]
        steps = _STEP * torch.eye(len(best), dtype=torch.float64)[free]
        hessian = torch.stack([self.cost(best + step)[1] - centre for step in steps])[:, free]
        curvatures, axes = torch.linalg.eigh((hessian + hessian.T) / (2 * _STEP))
        covariance = units.new_zeros(len(units), len(units))
        covariance[free[:, None], free] = axes / curvatures.clamp(min=1) @ axes.T
        return covariance * torch.outer(units, units)

    def gains(self, vector: Tensor) -> Tensor:
        """The RMS of each envelope's own coefficient: the size to which the freedom is relative."""
        columns = self._prior.envelope_columns(self._rows, self._features(vector))
        factor = torch.linalg.cholesky(self._covariance(vector))
        solved = torch.cholesky_solve(columns.flatten(1), factor)
        squares = (self._values @ solved).square() + 1 - (solved * columns.flatten(1)).sum(0)
        seen = _LEVEL * squares.view(columns.shape[1:]).mean(1).sqrt()
        return self._unseen_size * seen.clamp(min=1)


def fit_hyperparameters(
    prior: SectorPrior, data: GPDData, rows: Rows
) -> tuple[list[Envelopes], Calibration]:
    """Envelopes that have the mean and covariance of their posterior, in Laplace's approximation.

    They are the rows of an orthogonal design, so that a few of them stand for it without noise.
    """
    evidence = _Evidence(prior, data, rows)
    count = prior.num_shifts
    start = torch.zeros(sum(evidence.sizes), dtype=torch.float64)
    start[-len(data.datasets) :] = 1 - _BOUND
    best = minimize(evidence.cost, start, evaluations=60, bound=_BOUND)
    covariance = evidence.uncertainty(best)
    signs = torch.from_numpy(hadamard(_MEMBERS)).double()[:, 1 : count + 1]
    variances, axes = torch.linalg.eigh(covariance[:count, :count])
    members = []
    for step in signs @ (axes * variances.sqrt()) @ axes.T:
        vector = torch.cat([best[:count] + step, best[count:]])
        members.append(Envelopes(vector[:count], evidence.gains(vector)))
    normalizations, error_factors = evidence.scales(best)
    return members, Calibration(error_factors, normalizations, covariance[count:, count:])
