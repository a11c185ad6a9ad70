"""One channel's data, arranged by kinematic point for training a network."""

from dataclasses import replace

import torch
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.gpd.data import GPDData
from sbi_vm.simulators.gpd.operators import GPD, Rule, SubtractedRule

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

    def __init__(self, data: GPDData, rule: Rule) -> None:
        functionals = replace(data.functionals, rule=rule)
        kinematics, nodes, self._point = functionals.points
        self.kinematics, self._nodes = kinematics.float(), nodes.float()
        self._weights = functionals.weights.float()
        features = self._features(*self.kinematics.T)
        self._centre, spread = features.mean(0), features.std(0, correction=0)
        self._spread = torch.where(spread > 1e-4, spread, 1)

    @staticmethod
    def _features(xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        return torch.stack([xi, t, Q2.log()], -1)

    def inputs(self, x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        """x, with standardized ξ, t and ln Q², along a new last axis."""
        x, xi, t, Q2 = (part.float() for part in torch.broadcast_tensors(x, xi, t, Q2))
        return torch.cat(
            [x[..., None], (self._features(xi, t, Q2) - self._centre) / self._spread], -1
        )

    def choose(self, count: int) -> Tensor:
        return torch.randperm(len(self.kinematics))[:count]

    def at(self, points: Tensor) -> tuple[Tensor, ...]:
        """ξ, t and Q² as columns."""
        return self.kinematics[points, :, None].unbind(1)

    def predict(self, gpd: GPD, points: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the data at these points, and their predictions."""
        position = torch.full((len(self.kinematics),), -1)
        position[points] = torch.arange(len(points))
        rows = (position[self._point] >= 0).nonzero()[:, 0]
        values = gpd(self._nodes[points], *self.at(points))
        return rows, (
            values.index_select(-2, position[self._point[rows]]) * self._weights[rows]
        ).sum(-1)
