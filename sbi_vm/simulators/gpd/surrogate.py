"""The PV paper's analytic test function for H⁺."""

from itertools import product

import torch
from torch import Tensor

from sbi_vm.simulators.gpd.operators import GPD

__all__ = ["surrogate", "surrogate_terms"]

_POWERS = [powers for powers in product(range(3), repeat=3) if sum(powers) <= 2]
_REFERENCE_Q2 = 4.0


def surrogate_terms(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
    """x (1 − x²)² (1 − |x|)² times each of the ten monomials, along a new first axis."""
    shape = x * (1 - x**2) ** 2 * (1 - x.abs()) ** 2
    U, V, W = 2 * xi - 0.5, t + 0.5, torch.log(Q2 / _REFERENCE_Q2)
    return torch.stack([shape * U**i * V**j * W**k for i, j, k in _POWERS])


def surrogate(coefficients: Tensor) -> GPD:
    return lambda *point: torch.tensordot(coefficients, surrogate_terms(*point), dims=1)
