"""Gaussian noise with a covariance of its own for each draw."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["correlate", "upper_bands"]

_BAND = 13


def upper_bands(matrices: Tensor) -> list[Tensor]:
    """Groups of rows, from the diagonal on. The axes are (group, row, column, draw)."""
    starts = range(0, matrices.shape[1], _BAND)
    return [matrices[:, start : start + _BAND, start:].contiguous() for start in starts]


def correlate(noise: Tensor, bands: Sequence[Tensor]) -> Tensor:
    """Uᵀ noise for the Cholesky factor U of each matrix given as `upper_bands`, which it uses up.

    The draws lie along the last axis, which is several times faster than a LAPACK call for each.
    """
    total, start = torch.zeros_like(noise), 0
    for number, band in enumerate(bands):
        for row in range(band.shape[1]):
            # The ridge serves moments that are always zero, such as helicity moments at P_b = 0.
            band[:, row, row].clamp_(min=0).add_(1e-6)
            u = band[:, row, row:] * band[:, row, row, None].rsqrt()
            total[:, start:].addcmul_(u, noise[:, start, None])
            for rest in (band[:, row + 1 :, row + 1 :], *bands[number + 1 :]):
                tail = u[:, u.shape[1] - rest.shape[2] :]
                rest.addcmul_(tail[:, : rest.shape[1], None], tail[:, None], value=-1)
            start += 1
    return total
