"""A residual network of gated blocks."""

from torch import Tensor, nn

__all__ = ["GatedMLP"]


class _GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.expand, self.project = nn.Linear(width, 2 * width), nn.Linear(width, width)
        nn.init.zeros_(self.project.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        normalized = nn.functional.layer_norm(hidden, hidden.shape[-1:])
        gate, value = self.expand(normalized).chunk(2, -1)
        return hidden + self.project(nn.functional.silu(gate) * value)


class GatedMLP(nn.Module):
    """Maps a vector to `width` features. Gating multiplies features, which suits bilinear data."""

    def __init__(self, in_features: int, width: int = 128, depth: int = 3) -> None:
        super().__init__()
        self.first = nn.Linear(in_features, width)
        self.blocks = nn.Sequential(*(_GatedBlock(width) for _ in range(depth)))

    def forward(self, x: Tensor, shift: Tensor | float = 0.0) -> Tensor:
        """`shift` is added after the first layer, to condition the network."""
        return self.blocks(self.first(x) + shift)
