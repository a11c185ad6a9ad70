"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each layer's gradient covariance."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

__all__ = ["SOAP"]

_MOMENTUM, _DECAY = 0.9, 0.98
_REFRESH_EVERY = 40
_LARGEST_SIDE = 1024


class _Stack:
    """Parameters of one shape, updated together. Anything but a modest matrix gets plain Adam."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        first = parameters[0]
        self.momentum, self.variance = first.new_zeros(2, len(parameters), *first.shape)
        rotated = first.dim() == 2 and max(first.shape) <= _LARGEST_SIDE
        sides = first.shape if rotated else ()
        self.covariances = [first.new_zeros(len(parameters), side, side) for side in sides]
        self.bases = [torch.eye(side).to(first).repeat(len(parameters), 1, 1) for side in sides]

    def _into_basis(self, matrices: Tensor) -> Tensor:
        return self.bases[0].mT @ matrices @ self.bases[1] if self.bases else matrices

    def _from_basis(self, matrices: Tensor) -> Tensor:
        return self.bases[0] @ matrices @ self.bases[1].mT if self.bases else matrices

    def step(self, rate: float, weight_decay: float, count: int) -> None:
        gradient = torch.stack(
            [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        )
        rotated = self._into_basis(gradient)
        self.momentum.lerp_(rotated, 1 - _MOMENTUM)
        self.variance.lerp_(rotated.square(), 1 - _DECAY)
        update = self._from_basis(self.momentum / (self.variance.sqrt() + 1e-10))
        shrink = 1 - rate * weight_decay if gradient.dim() > 2 else 1
        rate *= (1 - _DECAY**count) ** 0.5 / (1 - _MOMENTUM**count)
        for parameter, change in zip(self.parameters, update, strict=True):
            parameter.mul_(shrink).sub_(change, alpha=rate)
        if self.bases and count % 2 == 0:
            self.covariances[0].baddbmm_(gradient, gradient.mT, beta=_DECAY)
            self.covariances[1].baddbmm_(gradient.mT, gradient, beta=_DECAY)
            if count % _REFRESH_EVERY == 0 or count in (4, 12):
                self._refresh()

    def _refresh(self) -> None:
        """One step of orthogonal iteration on each side. The moments follow the new axes."""
        turns = []
        for side, covariance in enumerate(self.covariances):
            basis, size = self.bases[side], covariance.diagonal(dim1=1, dim2=2).mean(1)
            product = covariance @ basis / (size[:, None, None] + 1e-30) + 1e-6 * basis
            order = (basis * product).sum(1, keepdim=True).argsort(-1, descending=True)
            self.bases[side] = torch.linalg.qr(product.take_along_dim(order, -1)).Q
            turns.append(basis.mT @ self.bases[side])
        self.momentum = turns[0].mT @ self.momentum @ turns[1]
        self.variance = turns[0].square().mT @ self.variance @ turns[1].square()


class SOAP(torch.optim.Optimizer):
    """It reaches the precision that narrow posteriors need in far fewer steps than Adam."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        by_shape = defaultdict(list)
        for parameter in self.param_groups[0]["params"]:
            by_shape[parameter.shape].append(parameter)
        self._stacks, self._count = [_Stack(group) for group in by_shape.values()], 0

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._count += 1
        settings = self.param_groups[0]
        for stack in self._stacks:
            stack.step(settings["lr"], settings["weight_decay"], self._count)
