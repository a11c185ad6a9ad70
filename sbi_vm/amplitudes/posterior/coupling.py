"""From each bin's own draws to draws of all bins together.

Each bin is sampled with the others integrated out. Its draws are then put in an order that follows
their joint density with the scale errors and the neighbours, which leaves its posterior as it is.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.joint import Marginal
from sbi_vm.parallel import releasing_memory

__all__ = ["couple"]

_ROUNDS = 150
_NEGLIGIBLE = 0.01  # about a correlation


def couple(
    marginals: Mapping[int, Marginal], draws: Mapping[int, Tensor]
) -> tuple[dict[int, Tensor], Tensor]:
    """The order of each bin's draws, and the scale errors (columns) that go with them."""
    orders, errors = dict[int, Tensor](), None

    def deviations(number: int) -> tuple[Tensor, Tensor]:
        """Made anew for each neighbour, since they are larger than the draws."""
        likelihood, theta = marginals[number].likelihood, draws[number]
        y = likelihood.deviation(likelihood.bilinears_of(theta[orders.get(number, slice(None))]))
        return y, likelihood.residual(y)

    largest_first = sorted(draws, key=lambda n: -marginals[n].sums.kinematics["events"])
    for number in releasing_memory(largest_first):
        marginal, (y, residual) = marginals[number], deviations(number)
        if errors is None:
            errors, orders[number] = marginal.scale_errors.sample(y), torch.arange(y.shape[1])
        else:
            earlier = [m @ deviations(n)[1] for n, m in marginal.neighbours.items() if n in orders]
            pull = torch.linalg.solve(marginal.scale_errors.covariance, errors)
            slots = torch.cat([pull, sum(earlier, 0 * residual)])
            orders[number] = _order(slots, torch.cat([marginal.scale_errors.mean(y), residual]))
    assert errors is not None
    return orders, errors.T


def _order(slots: Tensor, items: Tensor) -> Tensor:
    """A permutation π of the columns, drawn with the weight exp Σ_i slots_i · items_π(i)."""
    count = slots.shape[1]
    (slots, left), (items, right) = (
        torch.linalg.qr((x - x.mean(1, keepdim=True)).T) for x in (slots, items)
    )
    u, strengths, v = torch.linalg.svd(left @ right.T)
    kept = strengths > _NEGLIGIBLE * count
    if not kept.any():
        return torch.arange(count)
    slots, items = (slots @ u * strengths)[:, kept], (items @ v.T)[:, kept]
    # Ranks match the strongest direction at once. Swaps between near and far ranks do the rest.
    ranks, order = slots[:, 0].argsort(), items[:, 0].argsort()
    slots, places = slots[ranks], torch.arange(count)
    for _ in range(_ROUNDS):
        gap = int(math.exp(math.log(count / 2) * float(torch.rand(())) ** 0.5)) + 1
        first = places[: count - gap][
            (places[: count - gap] + int(torch.randint(2 * gap, ()))) // gap % 2 == 0
        ]
        one, other = order[first], order[first + gap]
        gain = ((slots[first] - slots[first + gap]) * (items[other] - items[one])).sum(1)
        swap = torch.rand(len(first)).log() < gain
        order[first], order[first + gap] = other.where(swap, one), one.where(swap, other)
    return order[ranks.argsort()]
