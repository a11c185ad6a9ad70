"""The paper's learned detector: an acceptance classifier and mixture-density residuals."""

from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from sbi_vm.ddpm.scaling import RobustScaler
from sbi_vm.errors import InputError
from sbi_vm.gated import GatedMLP
from sbi_vm.io.folders import staged
from sbi_vm.io.output import FORMAT_VERSION, check_format, load_tensors, save_tensors
from sbi_vm.io.products import SURROGATE
from sbi_vm.simulators.vector_meson.detectors import Detector
from sbi_vm.simulators.vector_meson.kinematics import wrap_angle
from sbi_vm.simulators.vector_meson.lab_detector import MOMENTA, PARTICLES, from_polar, to_polar
from sbi_vm.simulators.vector_meson.runs import Columns

__all__ = ["DetectorSurrogate", "residuals"]

_HARMONICS = (1, 2, 3, 6, 12, 18, 24)
_COMPONENTS, _WIDTH = 10, 96
_RESIDUALS = 3 * len(PARTICLES)
_FEATURES = len(PARTICLES) * (3 + 2 * len(_HARMONICS))
_FILE = "surrogate.safetensors"


def residuals(true: Tensor, reconstructed: Tensor) -> Tensor:
    """Relative in momentum, and in the two angles, from the outputs of `to_polar`."""
    size, theta, phi = reconstructed - true
    return torch.cat([size / true[0], theta, wrap_angle(phi)]).T


class DetectorSurrogate(nn.Module, Detector):
    """The detector of one run configuration. It reads the generated momenta."""

    measured = MOMENTA

    def __init__(self) -> None:
        super().__init__()
        self.feature_scaler, self.residual_scaler = (
            RobustScaler(_FEATURES),
            RobustScaler(_RESIDUALS),
        )
        self.classifier = nn.Sequential(GatedMLP(_FEATURES, _WIDTH, 2), nn.Linear(_WIDTH, 1))
        outputs = _COMPONENTS * (1 + 2 * _RESIDUALS)
        self.mixture = nn.Sequential(GatedMLP(_FEATURES, _WIDTH, 2), nn.Linear(_WIDTH, outputs))

    @staticmethod
    def features(polar: Tensor) -> Tensor:
        """The azimuthal harmonics resolve the sectors."""
        size, theta, phi = polar.float()
        phases = (torch.tensor(_HARMONICS)[:, None, None] * phi).flatten(0, 1)
        return torch.cat(
            [size.log(), theta, theta.clamp(min=1e-3).log(), phases.cos(), phases.sin()]
        ).T

    def logit(self, features: Tensor) -> Tensor:
        return self.classifier(self.feature_scaler(features))[:, 0]

    def density(self, features: Tensor) -> MixtureSameFamily:
        """Of the scaled residuals."""
        outputs = self.mixture(self.feature_scaler(features)).unflatten(1, (_COMPONENTS, -1))
        logits, mean, log_sd = outputs.split([1, _RESIDUALS, _RESIDUALS], -1)
        components = Independent(Normal(mean, log_sd.clamp(-7, 4).exp(), validate_args=False), 1)
        return MixtureSameFamily(
            Categorical(logits=logits[..., 0]), components, validate_args=False
        )

    @torch.no_grad()
    def acceptance(self, columns: Columns, beam_energy: float) -> Tensor:
        return self.logit(self.features(to_polar(columns))).sigmoid()

    @torch.no_grad()
    def smear(self, columns: Columns, noise: Tensor) -> dict[str, Tensor]:
        polar = to_polar(columns)
        if not polar.numel():
            return from_polar(polar)
        mixture = self.density(self.features(polar))
        normals = mixture.component_distribution
        chosen = torch.arange(noise.shape[1]), mixture.mixture_distribution.sample()
        scaled = normals.mean[chosen] + normals.stddev[chosen] * noise.T
        shifts = (scaled * self.residual_scaler.scale + self.residual_scaler.centre).T.view_as(
            polar
        )
        return from_polar(polar + shifts * torch.cat([polar[:1], torch.ones_like(polar[1:])]))

    def save(self, folder: str | Path) -> None:
        with staged(folder, SURROGATE) as scratch:
            self.write(scratch)

    def write(self, scratch: Path) -> None:
        """As one part of a result that is being saved."""
        save_tensors(scratch / _FILE, self.state_dict(), {"format_version": FORMAT_VERSION})

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        surrogate = cls()
        try:
            tensors, description = load_tensors(Path(folder) / _FILE)
            check_format(description)
            surrogate.load_state_dict(tensors)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{folder}: cannot load a detector surrogate: {error}.") from error
        return surrogate
