"""Three ways for a network to read one bin of vector-meson events."""

import torch
from torch import Tensor, nn

from sbi_vm.embeddings.local_fit import LocalFit, Measurement
from sbi_vm.gated import GatedMLP
from sbi_vm.simulators.vector_meson.amplitudes import get_tier
from sbi_vm.simulators.vector_meson.intensity import Events, basis
from sbi_vm.simulators.vector_meson.signature import SIGNATURE_SIZE

__all__ = ["EventEmbedding", "MomentEmbedding", "PrecisionEmbedding"]

_UNSCALED = (
    "{} reads x as the simulator gives it, but this x has been standardized or has another "
    "layout. Give sbi's config z_score_condition='none'."
)


class MomentEmbedding(nn.Module):
    """The paper's: moments and rates, read in the light of the signature that follows them in x.

    Args:
        x_features: the length of the x of `FamilySimulator`.
    """

    def __init__(self, x_features: int, width: int = 96) -> None:
        super().__init__()
        self.detector = GatedMLP(SIGNATURE_SIZE, width, depth=1)
        self.moments = GatedMLP(x_features - SIGNATURE_SIZE, width, depth=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.moments(x[..., :-SIGNATURE_SIZE], self.detector(x[..., -SIGNATURE_SIZE:]))


class EventEmbedding(nn.Module):
    """A weighted mean of functions of each event, for the x of `EventSimulator`.

    The functions are the intensity's own basis and learned ones. Neither the order of the rows,
    nor their number, nor rows of weight 0 matter.
    """

    reads_raw_x = True

    def __init__(self, tier: str = "unpolarized", width: int = 64, learned: int = 16) -> None:
        super().__init__()
        self.tier = get_tier(tier)
        size = self.tier.num_bilinears
        self.per_event = nn.Sequential(nn.Linear(size, learned), nn.SiLU())
        self.pooled = GatedMLP(size + learned + 2, width, depth=2)

    def forward(self, x: Tensor) -> Tensor:
        *fields, weight, marker = x.unbind(-1)
        if x.any() and not (
            len(fields) == len(Events.__dataclass_fields__) and (marker == 1).all()
        ):
            raise ValueError(_UNSCALED.format(type(self).__name__))
        g = 4 * torch.pi * basis(Events(*fields), self.tier).movedim(0, -1)
        total = weight.sum(-1, keepdim=True).clamp(min=1)
        mean = (weight[..., None, :] @ torch.cat([g, self.per_event(g)], -1))[..., 0, :] / total
        variance = weight.square().sum(-1, keepdim=True).clamp(min=1)
        return self.pooled(torch.cat([3 * mean, total.log() - 5, variance.log() - 5], -1))


class PrecisionEmbedding(nn.Module):
    """The best fit to the x of `PrecisionSimulator`, and the posterior's local shape there.

    The detector enters only through the precision. The shipped models read these same features.
    """

    reads_raw_x = True

    def __init__(self, tier: str = "unpolarized", width: int = 96) -> None:
        super().__init__()
        self.tier = get_tier(tier)
        size = self.tier.num_bilinears
        self.network = GatedMLP(self.features(torch.eye(size, size + 1)[None]).shape[-1], width, 2)

    @torch.no_grad()
    def features(self, x: Tensor) -> Tensor:
        """The part with no weights. Apply it once to a training set, and train on the result."""
        root = x[..., :-1]
        gram = root @ root.mT
        if (gram.triu(1).abs().amax((1, 2)) > 1e-3 * gram.amax((1, 2))).any():
            raise ValueError(_UNSCALED.format(type(self).__name__))
        measurement = Measurement(self.tier, root, x[:, None, :, -1])
        fit = LocalFit.at(measurement, measurement.descend(measurement.spectral_start()))
        return fit.features[:, 0].nan_to_num(0, 0, 0)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, *x.shape[-2:])
        features = torch.cat([self.features(part) for part in rows.split(256)])
        return self.network(features / 2).reshape(*x.shape[:-2], -1)
