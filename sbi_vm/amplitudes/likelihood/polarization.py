"""Errors of the polarizations as factors on the terms that they multiply."""

from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["Factors"]

_ELEMENTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Factors:
    """What it adds to a log likelihood that the scale errors' shifts follow the amplitudes.

    The measurements `observed` − `design` y − (`shifts` + `growth` y) ν are standard normal, and
    ν is Gaussian with `mean` and the covariance `root` `root`ᵀ. The Gaussian form has the integral
    over ν for `growth` = 0.
    """

    observed: Tensor
    design: Tensor
    shifts: Tensor
    growth: Tensor
    mean: Tensor
    root: Tensor

    def _integral(self, y: Tensor, shifts: Tensor) -> Tensor:
        residual = (self.observed - y.T @ self.design.T - shifts @ self.mean)[..., None]
        directions = (shifts @ self.root).mT
        factor = torch.linalg.cholesky_ex(directions @ directions.mT + torch.eye(len(self.mean))).L
        gain = torch.linalg.solve_triangular(factor, directions @ residual, upper=False)
        volume = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return (gain.square().sum((1, 2)) - residual.square().sum((1, 2))) / 2 - volume

    def __call__(self, y: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        values, gradients = [], list[Tensor]()
        for part in y.double().split(1 + _ELEMENTS_AT_ONCE // self.shifts.numel(), 1):
            with torch.set_grad_enabled(with_gradient):
                part = part.detach().requires_grad_()
                moving = self.shifts + torch.tensordot(part, self.growth, ([0], [2]))
                value = self._integral(part, moving) - self._integral(part, self.shifts)
                gradients += torch.autograd.grad(value.sum(), part) if with_gradient else ()
            values.append(value.detach())
        return torch.cat(values).to(y), torch.cat(gradients, 1).to(y) if with_gradient else None
