"""The posterior that `DDPM.build_posterior` returns."""

import warnings
from pathlib import Path
from typing import Any, Self

import torch
from sbi.inference.posteriors import DirectPosterior
from torch import Tensor, nn
from torch.distributions import Distribution

from sbi_vm.ddpm.estimator import DiffusionEstimator
from sbi_vm.ddpm.storage import load_estimator, save_estimator

__all__ = ["DDPMPosterior"]


class DDPMPosterior(DirectPosterior):
    """sbi's direct posterior, without the rejection step that a diffusion on the support spares."""

    posterior_estimator: DiffusionEstimator

    def __init__(
        self, estimator: DiffusionEstimator, prior: Distribution, device: str | None = None
    ) -> None:
        super().__init__(estimator, prior, device=device, enable_transform=False)

    def sample(
        self,
        sample_shape: Any = (),
        x: Tensor | None = None,
        show_progress_bars: bool = True,
        **kwargs: Any,
    ) -> Tensor:
        """Draws of shape (*sample_shape, parameters) for one observation."""
        x = self._x_else_default_x(x)
        self._check_num_observations(len(x))
        return self.sample_batched(sample_shape, x, show_progress_bars).squeeze(-2)

    def sample_batched(
        self, sample_shape: Any, x: Tensor, show_progress_bars: bool = True, **kwargs: Any
    ) -> Tensor:
        """Draws of shape (*sample_shape, observations, parameters)."""
        self.posterior_estimator.show_progress = show_progress_bars
        return self.posterior_estimator.eval().sample(torch.Size(sample_shape), self._process_x(x))

    def sample_and_log_prob(
        self, sample_shape: Any = (), x: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Deterministic draws for one observation, and their exact log density."""
        x = self._x_else_default_x(x)
        self._check_num_observations(len(x))
        theta, log_prob = self.posterior_estimator.sample_and_log_prob(torch.Size(sample_shape), x)
        return theta.squeeze(-2), log_prob.squeeze(-1)

    def leakage_correction(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """All the mass lies within the prior."""
        return torch.ones((), device=self._device)

    def map(
        self, x: Tensor | None = None, num_iter: int = 60, num_to_optimize: int = 4, **kwargs: Any
    ) -> Tensor:
        """The mode, by gradient ascent from the most probable of some draws."""
        x = self._x_else_default_x(x)
        theta, log_prob = self.sample_and_log_prob((kwargs.get("num_init_samples", 200),), x)
        transform = self.posterior_estimator.transform
        unbounded = transform.inv(theta)
        starts = unbounded[log_prob.topk(num_to_optimize).indices]
        # Steps are in units of the posterior's width, whatever the units of θ.
        shift = torch.zeros_like(starts, requires_grad=True)
        optimizer = torch.optim.Adam([shift], kwargs.get("learning_rate", 0.1))
        best, best_value = theta[log_prob.argmax()], -torch.inf
        for _ in range(num_iter):
            points = transform(starts + shift * unbounded.std(0))
            values = self.log_prob(points, x, track_gradients=True)
            if values.max() > best_value:
                best, best_value = points[values.argmax()].detach(), float(values.detach().max())
            (shift.grad,) = torch.autograd.grad(-values.sum(), shift)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.95
        return best

    def _process_x(self, x: Any) -> Tensor:
        x = super()._process_x(x)
        outside = self.posterior_estimator.x_scaler.outside(x).flatten(1)
        if outside.any():
            observation, feature = outside.nonzero()[0].tolist()
            warnings.warn(
                f"Feature {feature} of observation {observation} lies outside the training "
                "simulations, so its posterior cannot be trusted. Widen the simulations.",
                stacklevel=3,
            )
        return x

    def save(self, filename: str | Path) -> None:
        """Write `model.safetensors` and `model.json` into a folder."""
        save_estimator(self.posterior_estimator, filename, self.prior)

    @classmethod
    def load(
        cls, filename: str | Path, prior: Distribution, embedding_net: nn.Module | None = None
    ) -> Self:
        """Read a saved folder. Code is not stored, so pass the prior, and a fresh embedding net."""
        return cls(load_estimator(filename, prior, embedding_net), prior)
