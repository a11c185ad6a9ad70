"""What a network reads at a point (x, ξ, t, Q²), and what its outputs multiply."""

from typing import Literal

import torch
from torch import Tensor

from sbi_vm.simulators.gpd.double_distribution import power_series_gpd

__all__ = ["NUM_INPUTS", "Encoder", "FormName", "PlainEncoder", "ShapeEncoder"]

FormName = Literal["shapes", "plain"]

NUM_INPUTS = 4
# Profile N, then α and the size of each h(β) = size β^(−α) (1 − β)^(2N+1).
_SHAPES = {1: {0.5: 1.0, -0.5: 2.0}, 2: {1.15: 0.1, 0.0: 3.0}}
# On all inputs but x, so that a network starts out nearly constant.
_GAIN = 0.3


class PlainEncoder:
    """The papers' inputs: x, and ξ, t and ln Q² standardized over the data's `kinematics`.

    Args:
        gain: on all but x. A small one starts a network with the same shape in x at every point.
    """

    outputs = 1

    def __init__(self, kinematics: Tensor, gain: float = 1.0) -> None:
        features = self._features(*kinematics.float().T)
        self._centre, spread = features.mean(0), features.std(0, correction=0)
        self._spread = torch.where(spread > 1e-4, spread, 1) / gain

    @staticmethod
    def _features(xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        return torch.stack([xi, t, Q2.log()], -1)

    def __call__(self, x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        """The inputs, along a new last axis."""
        x, xi, t, Q2 = (part.float() for part in torch.broadcast_tensors(x, xi, t, Q2))
        return torch.cat(
            [x[..., None], (self._features(xi, t, Q2) - self._centre) / self._spread], -1
        )

    def combine(self, encoded: Tensor, outputs: Tensor) -> Tensor:
        return outputs[..., 0]


class ShapeEncoder:
    """H = Σ_k f_k(|x|, ln √(x² + ξ²), t, ln Q²) × S_k(x, ξ), where f is the network.

    The S_k are valence-like and sea-like double distributions, and a D-term. They hold the
    symmetry in x, the endpoint, the peak at small ξ and the kink at x = ξ. A constant network is
    then a GPD that obeys polynomiality, and the data bend it only as far as they must.
    """

    outputs = sum(map(len, _SHAPES.values())) + 1

    def __init__(self, kinematics: Tensor, plus: bool) -> None:
        self._plain, self._plus = PlainEncoder(kinematics, _GAIN), plus

    def _shapes(self, x: Tensor, xi: Tensor) -> Tensor:
        x, xi, found = x.double()[..., None], xi.double()[..., None], []
        for order, sizes in _SHAPES.items():
            alpha, size = x.new_tensor(list(sizes.items())).T
            # H⁻ has no sea, whose first moment would diverge.
            alpha = alpha if self._plus else alpha.clamp(max=0.7)
            sides = power_series_gpd(torch.stack([x, -x]), xi, alpha, size[:, None], order)
            found.append(sides[0] - sides[1] if self._plus else sides[0] + sides[1])
        z = (x / xi.clamp(min=1e-30)).clamp(-1, 1)
        inner = (1 - z**2) * (z if self._plus else 1)
        return torch.cat([*found, inner], -1).float()

    def __call__(self, x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        """The inputs and then the shapes, along a new last axis."""
        x, xi, t, Q2 = torch.broadcast_tensors(x, xi, t, Q2)
        inputs = self._plain(x.abs(), xi, t, Q2)
        inputs[..., 1] = _GAIN * (torch.hypot(x, xi) / 0.2).clamp(min=1e-6).log()
        return torch.cat([inputs, self._shapes(x, xi)], -1)

    def combine(self, encoded: Tensor, outputs: Tensor) -> Tensor:
        return (encoded[..., NUM_INPUTS:] * outputs).sum(-1)


Encoder = PlainEncoder | ShapeEncoder
