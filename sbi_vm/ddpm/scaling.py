"""Bringing inputs of any size to order one."""

import torch
from torch import Tensor, nn

__all__ = ["RobustScaler"]

_ROWS = 20_000


class RobustScaler(nn.Module):
    """Centres and scales the last axis by quantiles, so that outliers do not squash the rest."""

    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name in ("centre", "scale", "low", "high"):
            self.register_buffer(name, torch.ones(size))

    def fit(self, values: Tensor) -> None:
        rows = values.reshape(-1, values.shape[-1])
        self.low, self.high = (
            rows.nan_to_num(torch.inf).amin(0),
            rows.nan_to_num(-torch.inf).amax(0),
        )
        sample = rows[torch.randperm(len(rows))[:_ROWS]]
        low, centre, high = sample.nanquantile(rows.new_tensor([0.025, 0.5, 0.975]), 0)
        # Features that are nearly always the same fall back on their range, and constants on 1.
        scale = torch.where(high > low, (high - low) / 4, self.high - self.low)
        self.centre, self.scale = centre.clone(), torch.where(scale > 0, scale, 1)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale

    def outside(self, values: Tensor) -> Tensor:
        """Whether each value lies clearly beyond all that `fit` saw."""
        margin = 0.25 * (self.high - self.low) + 1e-4 * self.centre.abs()
        return (values < self.low - margin) | (values > self.high + margin)
