"""One channel's data, arranged by kinematic point for training a network."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.gpd.data import GPDData
from sbi_vm.gpd.forms import Encoder
from sbi_vm.simulators.gpd.operators import Rule, SubtractedRule

__all__ = ["NETWORK_RULE", "PointBatches", "network_flavour"]

# Networks are smooth, so a quarter of the usual nodes is enough.
NETWORK_RULE = SubtractedRule(8, 16)


def network_flavour(data: GPDData, method: str) -> str:
    """The one flavour of H in the data. The papers' methods fit no more than that."""
    flavours = {channel.flavour for channel in data.by_channel() if channel.gpd == "H"}
    if len(flavours) != 1:
        raise InputError(
            f"Method '{method}' fits H in one flavour, but column 'flavour' gives "
            f"{sorted(flavours) or 'none'}. Keep one, or use the method 'gaussian'."
        )
    return flavours.pop()


class PointBatches:
    """Data at the same point share their nodes, and so the network's evaluations."""

    def __init__(self, data: GPDData, rule: Rule, encoder: Encoder) -> None:
        functionals = replace(data.functionals, rule=rule)
        kinematics, nodes, self._point = functionals.points
        self.kinematics, self._weights = kinematics.float(), functionals.weights.float()
        self._encoded = encoder(nodes, *kinematics[:, :, None].unbind(1))

    def choose(self, count: int) -> Tensor:
        return torch.randperm(len(self.kinematics))[:count]

    def at(self, points: Tensor) -> tuple[Tensor, ...]:
        """ξ, t and Q² as columns."""
        return self.kinematics[points, :, None].unbind(1)

    def predict(self, network: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the data at these points, and what a function of encoded points predicts."""
        position = torch.full((len(self.kinematics),), -1)
        position[points] = torch.arange(len(points))
        rows = (position[self._point] >= 0).nonzero()[:, 0]
        values = network(self._encoded[points])
        return rows, (
            values.index_select(-2, position[self._point[rows]]) * self._weights[rows]
        ).sum(-1)
