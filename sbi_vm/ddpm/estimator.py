"""The diffusion model as an sbi density estimator."""

import math
from collections.abc import Callable
from typing import Any

import torch
from sbi.neural_nets.estimators import ConditionalDensityEstimator
from torch import Tensor, nn
from torch.distributions import Transform
from tqdm.auto import tqdm

from sbi_vm.ddpm.config import DDPMConfig
from sbi_vm.ddpm.networks import PaperNetwork, ResidualNetwork
from sbi_vm.ddpm.process import CosineSchedule, LinearSchedule, ancestral, integrate
from sbi_vm.ddpm.scaling import RobustScaler

__all__ = ["DiffusionEstimator"]

_DEFAULT_STEPS = {"deterministic": 20, "ancestral": 200}
# The Gaussian fit only has to set the scale; weighted fully, it crowds out learning the shape.
_GAUSSIAN_WEIGHT = 0.3
_NEWTON_STEPS, _NEWTON_TOLERANCE = 30, 1e-3
_CHUNK = 4096  # rows whose activations stay in the cache


class DiffusionEstimator(ConditionalDensityEstimator):
    """q(θ | x), with sbi's shapes: θ is (sample, batch, parameter) and x is (batch, ...).

    Args:
        transform: maps an unbounded space onto the prior's support, so no draw is ever rejected.
    """

    def __init__(
        self,
        config: DDPMConfig,
        input_shape: torch.Size,
        condition_shape: torch.Size,
        transform: Transform,
        embedding_net: nn.Module | None = None,
    ) -> None:
        embedding = embedding_net or nn.Identity()
        with torch.no_grad():
            device = next(embedding.parameters(), torch.empty(0)).device
            features = embedding.eval()(torch.zeros(2, *condition_shape, device=device))[0].numel()
        size = transform.inverse_shape(input_shape)[0]
        paper = config.recipe == "paper"
        network = (PaperNetwork if paper else ResidualNetwork)(size, features, config)
        super().__init__(network, input_shape, condition_shape)
        self.config, self.transform, self.embedding = config, transform, embedding
        self.schedule = LinearSchedule() if paper else CosineSchedule()
        self.theta_scaler, self.x_scaler = RobustScaler(size), RobustScaler(condition_shape[-1])
        self.show_progress = False

    @property
    def embedding_net(self) -> nn.Module:
        return self.embedding

    def fit_scalers(self, theta: Tensor, x: Tensor) -> None:
        self.theta_scaler.fit(self.transform.inv(theta))
        self.x_scaler.fit(x)

    def scale_theta(self, theta: Tensor) -> Tensor:
        return self.theta_scaler(self.transform.inv(theta))

    def scale_x(self, x: Tensor) -> Tensor:
        """Order one, with long tails made logarithmic; unless the embedding net wants raw x."""
        if getattr(self.embedding, "reads_raw_x", False):
            return x
        return 3 * torch.asinh(self.x_scaler(x) / 3)

    def _encode(self, scaled_x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.net.encode(self.embedding(scaled_x).flatten(1))

    def loss(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        return self.scaled_loss(self.scale_theta(input), self.scale_x(condition))

    def _errors(self, theta: Tensor, x: Tensor, fraction: Tensor) -> tuple[Tensor, ...]:
        """The velocity's squared error and its angle; the encoder's residual and log scale."""
        context, mean, log_scale = self._encode(x)
        residual = (theta - mean) * torch.exp(-log_scale)
        clean, noise = residual.detach(), torch.randn_like(theta)
        angle = self.schedule.angles(fraction)
        cos, sin = angle.cos(), angle.sin()
        velocity = self.net.velocity(cos * clean + sin * noise, angle, context)
        return (velocity - (cos * noise - sin * clean)).square(), angle, residual, log_scale

    def scaled_loss(self, theta: Tensor, x: Tensor) -> Tensor:
        """The loss of each pair, given the results of `scale_theta` and `scale_x`."""
        error, angle, residual, log_scale = self._errors(theta, x, torch.rand_like(theta[:, :1]))
        if self.config.recipe == "paper":
            return (angle.cos() ** 2 * error).mean(-1)
        return (error + _GAUSSIAN_WEIGHT * (residual.square() / 2 + log_scale)).mean(-1)

    def validation_loss(self, theta: Tensor, x: Tensor) -> Tensor:
        """The variational bound on −log q per parameter, up to a constant.

        The training loss cannot rank weights: too large a scale makes the denoising look easy.
        """
        if self.config.recipe == "paper":
            return self.scaled_loss(theta, x)
        fraction = torch.empty_like(theta[:, :1]).uniform_(0.05, 1)
        error, angle, _, log_scale = self._errors(theta, x, fraction)
        return (0.95 * math.pi * fraction / angle.tan() * (error - 1) + log_scale).mean(-1)

    def _angles(self, deterministic: bool) -> list[float]:
        """From zero upwards."""
        sampler = "deterministic" if deterministic else "ancestral"
        chosen = self.config.sampling_steps if sampler == self.config.sampler else None
        fractions = torch.linspace(
            0, 1, (chosen or _DEFAULT_STEPS[sampler]) + 1, dtype=torch.float64
        )
        return self.schedule.angles(fractions).unique().tolist()

    def _solve(
        self, solver: Callable[..., Tensor], y: Tensor, context: Tensor, angles: list[float]
    ) -> Tensor:
        return solver(lambda y, t: self.net.velocity(y, y.new_full((1,), t), context), y, angles)

    def _flow(self, y: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The deterministic sampler's map of rows of noise, and the Jacobian of that very map."""
        angles = self._angles(True)[::-1]

        def one_row(y: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
            end = self._solve(integrate, y, context, angles)
            return end, end

        with_jacobian = torch.vmap(torch.func.jacrev(one_row, has_aux=True))
        rows = max(1, _CHUNK // y.shape[-1])
        parts = [
            with_jacobian(*pair) for pair in zip(y.split(rows), context.split(rows), strict=True)
        ]
        jacobians, ends = (torch.cat(part) for part in zip(*parts, strict=True))
        return ends, jacobians

    def _noise_behind(self, y: Tensor, context: Tensor) -> Tensor:
        """The inverse of `_flow`, by Newton's method.

        Stepping the other way is only a start: between two modes that map folds over itself, and
        its density counts the same noise three times.
        """
        with torch.no_grad():
            noise = self._solve(integrate, y, context, self._angles(True))
            end, jacobian = self._flow(noise, context)
            miss, length = y - end, torch.ones_like(y[:, :1])
            for _ in range(_NEWTON_STEPS):
                rows = (miss.norm(dim=1) > _NEWTON_TOLERANCE).nonzero()[:, 0]
                if not len(rows):
                    break
                step = torch.linalg.solve_ex(jacobian[rows], miss[rows]).result
                trial = noise[rows] + length[rows] * step
                end, slope = self._flow(trial, context[rows])
                closer = (y[rows] - end).norm(dim=1) < miss[rows].norm(dim=1)
                length[rows] = torch.where(closer[:, None], 4, 0.25).mul(length[rows]).clamp(max=1)
                rows = rows[closer]
                noise[rows], jacobian[rows] = trial[closer], slope[closer]
                miss[rows] = y[rows] - end[closer]
        # A step of length zero, which carries the gradient of the solution.
        miss = y - self._solve(integrate, noise, context, self._angles(True)[::-1])
        return noise + torch.linalg.solve_ex(jacobian, miss - miss.detach()).result

    def _rows(self, count: int, condition: Tensor) -> list[Tensor]:
        """The encoder's outputs, repeated for `count` draws of each observation."""
        self._check_condition_shape(condition)
        encoded = self._encode(self.scale_x(condition.reshape(-1, *self.condition_shape)))
        return [part.expand(count, -1, -1).flatten(0, 1) for part in encoded]

    def _unbounded(self, y: Tensor, mean: Tensor, log_scale: Tensor) -> Tensor:
        return (mean + log_scale.exp() * y) * self.theta_scaler.scale + self.theta_scaler.centre

    def _log_density(
        self, noise: Tensor, jacobian: Tensor, log_scale: Tensor, unbounded: Tensor, theta: Tensor
    ) -> Tensor:
        return (
            -(noise.square() / 2 + math.log(2 * math.pi) / 2 + log_scale).sum(-1)
            - jacobian.slogdet().logabsdet
            - self.theta_scaler.scale.log().sum()
            - self.transform.log_abs_det_jacobian(unbounded, theta)
        )

    @torch.no_grad()
    def sample(self, sample_shape: torch.Size, condition: Tensor, **kwargs: Any) -> Tensor:
        context, mean, log_scale = self._rows(math.prod(sample_shape), condition)
        deterministic = self.config.sampler == "deterministic"
        solver, angles = (
            integrate if deterministic else ancestral,
            self._angles(deterministic)[::-1],
        )
        chunks = list(zip(torch.randn_like(mean).split(_CHUNK), context.split(_CHUNK), strict=True))
        bar = tqdm(chunks, "Sampling", disable=not self.show_progress, delay=1, leave=False)
        y = torch.cat([self._solve(solver, noise, part, angles) for noise, part in bar])
        theta = self.transform(self._unbounded(y, mean, log_scale))
        return theta.reshape(*sample_shape, len(condition), *self.input_shape)

    @torch.no_grad()
    def sample_and_log_prob(
        self, sample_shape: torch.Size, condition: Tensor, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Deterministic draws with their exact density, as importance weights need."""
        context, mean, log_scale = self._rows(math.prod(sample_shape), condition)
        noise = torch.randn_like(mean)
        y, jacobian = self._flow(noise, context)
        unbounded = self._unbounded(y, mean, log_scale)
        theta = self.transform(unbounded)
        log_prob = self._log_density(noise, jacobian, log_scale, unbounded, theta)
        shape = (*sample_shape, len(condition))
        return theta.reshape(*shape, *self.input_shape), log_prob.reshape(shape)

    def log_prob(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        """The density of the deterministic sampler."""
        input, condition, batch = self._broadcast_and_align(input, condition)
        context, mean, log_scale = self._rows(1, condition.flatten(0, 1))
        theta = input.flatten(0, 1)
        unbounded = self.transform.inv(theta)
        y = (self.theta_scaler(unbounded) - mean) * torch.exp(-log_scale)
        noise = self._noise_behind(y, context)
        _, jacobian = self._flow(noise, context)
        log_prob = self._log_density(noise, jacobian, log_scale, unbounded, theta)
        return log_prob.reshape(len(input), batch)
