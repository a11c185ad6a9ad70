"""Optimizers: Newton's method for many small problems at once, and L-BFGS for a large one."""

from collections.abc import Callable

import numpy as np
import scipy.optimize
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

__all__ = ["LogDensity", "by_autograd", "maximize", "minimize"]

_THREADS = ThreadpoolController()


# Rows of real parameters in. Out: each row's value, its gradient, and about minus its Hessian.
type LogDensity = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]


def by_autograd(residuals: Callable[[Tensor], Tensor]) -> LogDensity:
    """−½ Σ residuals², of any differentiable function that treats each row on its own."""

    def density(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found = residuals(points)
        jacobian = torch.autograd.functional.jacobian(
            lambda rows: residuals(rows).sum(0), points, vectorize=True
        ).movedim(0, -1)
        return (
            -found.square().sum(1) / 2,
            -(jacobian @ found[..., None])[..., 0],
            jacobian @ jacobian.mT,
        )

    return density


def maximize(
    density: LogDensity, starts: Tensor, metric: Tensor, iterations: int, tolerance: float = 1e-3
) -> tuple[Tensor, Tensor]:
    """The maximum near each row of `starts`, and its value, by Levenberg and Marquardt's method.

    Args:
        metric: a precision matrix. The first steps have about unit length in it.
        tolerance: the gain, expected of the next step, below which a row has arrived.
    """
    points, state = starts.clone(), density(starts)
    damping = torch.ones_like(state[0])
    for _ in range(iterations):
        value, gradient, curvature = state
        factor, indefinite = torch.linalg.cholesky_ex(curvature + damping[:, None, None] * metric)
        step = torch.cholesky_solve(gradient[..., None], factor)[..., 0]
        step = step.nan_to_num(0, 0, 0) * (indefinite == 0)[:, None]
        if not indefinite.any() and ((step * gradient).sum(1) * (1 + damping)).max() < tolerance:
            break
        proposed = density(points + step)
        better = proposed[0] > value
        for kept, new in zip((points, *state), (points + step, *proposed), strict=True):
            kept[better] = new[better]
        damping *= torch.where(better, 0.3, 4)
    return points, state[0]


def minimize(
    function: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    evaluations: int,
    bound: float | None = None,
) -> Tensor:
    """The minimum, within ±`bound`, of a function that gives its value and its gradient."""

    def for_scipy(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(torch.tensor(flat).view(start.shape))
        return float(value), gradient.flatten().numpy()

    # SciPy's idle BLAS threads would otherwise spin on the cores that torch is using.
    with _THREADS.limit(limits=1, user_api="blas"):
        found = scipy.optimize.minimize(
            for_scipy,
            start.double().flatten().numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=None if bound is None else [(-bound, bound)] * start.numel(),
            options={"maxfun": evaluations},
        )
    return torch.from_numpy(found.x).view(start.shape)
