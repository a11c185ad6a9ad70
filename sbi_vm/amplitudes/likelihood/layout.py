"""From each run's own sums to the rows of a bin's linear problem."""

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.model import Model
from sbi_vm.simulators.vector_meson.response import whitener

__all__ = ["Layout"]

# A covariance needs this many rows for each of its dimensions.
_ROWS_PER_SUM = 20


class Layout:
    """In order: auxiliary rows, main rows, each run's own sums, and the histograms.

    The first two are whitened, and are fitted. The main sums are the optimal observables, added up
    over the runs, and each run's count. The auxiliary ones are all the others, less what follows
    from the main sums, so that they measure nuisances alone.

    Args:
        covariances: of the sums of `Observables`, for each run.
        scarcity: one over the number of rows behind them. The fewer, the less the auxiliary count.
    """

    def __init__(self, model: Model, covariances: Tensor, scarcity: float) -> None:
        size = model.tier.num_bilinears
        self.count_row = model.varying.stop + model.s_wave * size
        self.cells = slice(self.count_row + 1 + len(model.exponents), None)
        self.own, self._runs = [*range(size), self.count_row], len(covariances)
        self.auxiliary = self.cells.start - size

        by_count = covariances[:, self.count_row, : self.cells.start]
        of_counts = torch.cat([by_count.T, by_count[:, self.count_row].diag()])
        covariance = torch.cat([self._pooled(covariances[..., : self.cells.start]), of_counts], 1)
        unit, others = (
            torch.eye(len(covariance), dtype=torch.float64),
            slice(size, self.cells.start),
        )
        main = torch.cat([unit[:size], unit[others.stop :]])
        main = whitener(main @ covariance @ main.T) @ main
        rest = unit[others] - covariance[others] @ main.T @ main
        distrust = 1e-3 + (_ROWS_PER_SUM * self.auxiliary * scarcity) ** 2
        ridge = distrust * covariance.diagonal()[others] + 1e-12 * covariance.diagonal().max()
        factor = torch.linalg.cholesky(rest @ covariance @ rest.T + ridge.diag())
        self._white = torch.cat([torch.linalg.solve_triangular(factor, rest, upper=False), main])
        self.fitted = len(self._white)

    def _pooled(self, by_run: Tensor) -> Tensor:
        return torch.cat([by_run.sum(0)[: self.cells.start], by_run[:, self.count_row]])

    def whitened(self, by_run: Tensor) -> Tensor:
        """The fitted rows, from anything whose first two axes are the runs and their sums."""
        return self._white @ self._pooled(by_run)

    def __call__(self, by_run: Tensor) -> Tensor:
        """All the rows."""
        views = by_run[:, self.own].flatten(0, 1), by_run.sum(0)[self.cells]
        return torch.cat([self.whitened(by_run), *views])

    def rows_of(self, run: int) -> slice:
        return slice(*(self.fitted + len(self.own) * index for index in (run, run + 1)))

    @property
    def histogram_rows(self) -> slice:
        return slice(self.rows_of(self._runs).start, None)
