"""SciPy's L-BFGS for torch functions."""

from collections.abc import Callable

import numpy as np
import scipy.optimize
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

__all__ = ["minimize"]

_THREADS = ThreadpoolController()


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
