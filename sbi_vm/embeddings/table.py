"""An embedding of a table of GPD data."""

import torch
from torch import Tensor, nn

from sbi_vm.gated import GatedMLP
from sbi_vm.simulators.gpd.operators import Functionals, Kind

__all__ = ["TableEmbedding"]


class TableEmbedding(nn.Module):
    """Pools a table's values with weights that are learned functions of each row's kinematics.

    The weights do not depend on the number or the order of the rows. Since the data are linear in
    the GPD, pooling them linearly loses little, and costs one matrix product.
    """

    rows: Tensor

    def __init__(self, data: Functionals, out_features: int = 48) -> None:
        super().__init__()
        kind = data.kind
        columns = [kind == Kind.REAL, kind == Kind.IMAGINARY, kind.clamp(min=0) / 4, data.x]
        columns += [
            3 * data.xi,
            torch.log10(data.xi + 1e-4) + 1,
            2 * data.t,
            torch.log(data.Q2 / 4),
        ]
        self.register_buffer("rows", torch.stack([c.float() for c in columns], 1), persistent=False)
        self.weights = GatedMLP(len(columns), out_features, depth=2)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weights(self.rows) * (4 / len(self.rows))
