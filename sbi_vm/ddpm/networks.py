"""The networks of the two recipes. Each gives a context for x, and a velocity."""

import torch
from torch import Tensor, nn

from sbi_vm.ddpm.config import DDPMConfig
from sbi_vm.gated import GatedMLP

__all__ = ["PaperNetwork", "ResidualNetwork"]


def _time_features(angle: Tensor, highest: float, count: int) -> Tensor:
    phases = angle * torch.logspace(0, 1, count // 2, base=highest, device=angle.device)
    return torch.cat([phases.sin(), phases.cos()], -1)


class ResidualNetwork(nn.Module):
    """Predicts each parameter's mean and scale from x, so that only the shape is diffused.

    Posteriors are often a hundred times narrower than the prior. A denoiser alone would have to
    resolve that at every step; here the encoder does it once.
    """

    def __init__(self, parameters: int, features: int, config: DDPMConfig) -> None:
        super().__init__()
        self.encoder = GatedMLP(features, config.width, config.encoder_depth)
        self.location = nn.Linear(config.width, 2 * parameters)
        self.context = nn.Linear(config.width + 2 * parameters, config.width)
        self.time = nn.Linear(16, config.width, bias=False)
        self.denoiser = GatedMLP(parameters, config.width, config.depth)
        self.output = nn.Linear(config.width, parameters)
        for tensor in (*self.location.parameters(), *self.output.parameters()):
            nn.init.zeros_(tensor)

    def encode(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The denoiser's context, and the mean and log scale of the parameters."""
        hidden = self.encoder(features)
        mean, log_scale = self.location(hidden).chunk(2, -1)
        log_scale = log_scale.clamp(-12, 4)
        context = self.context(torch.cat([hidden, mean.detach(), log_scale.detach()], -1))
        return context, mean, log_scale

    def velocity(self, y: Tensor, angle: Tensor, context: Tensor) -> Tensor:
        time = self.time(_time_features(angle.sqrt(), 16, 16))
        return self.output(self.denoiser(y, context + time))


class PaperNetwork(nn.Module):
    """Plain SiLU layers that predict the noise."""

    def __init__(self, parameters: int, features: int, config: DDPMConfig) -> None:
        super().__init__()
        width = config.width

        def layers(inputs: int, depth: int) -> list[nn.Module]:
            sizes = [inputs] + [width] * (depth - 1)
            return [layer for size in sizes for layer in (nn.Linear(size, width), nn.SiLU())]

        self.conditioner = nn.Sequential(*layers(features, config.encoder_depth))
        self.denoiser = nn.Sequential(
            *layers(parameters + 64 + width, config.depth), nn.Linear(width, parameters)
        )
        self._size = parameters

    def encode(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        zeros = features.new_zeros(*features.shape[:-1], self._size)
        return self.conditioner(features), zeros, zeros

    def velocity(self, y: Tensor, angle: Tensor, context: Tensor) -> Tensor:
        parts = (y, _time_features(angle, 200, 64), context)
        noise = self.denoiser(torch.cat([part.expand(*y.shape[:-1], -1) for part in parts], -1))
        return (noise - angle.sin() * y) / angle.cos()
