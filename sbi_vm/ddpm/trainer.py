"""Training with sbi's API."""

import warnings
from copy import deepcopy
from typing import Any, Literal, NoReturn, Self

import torch
from sbi.inference.trainers.npe.npe_base import PosteriorEstimatorTrainer
from sbi.utils import within_support
from sbi.utils.sbiutils import ImproperEmpirical
from torch import Tensor, nn
from torch.distributions import Distribution

from sbi_vm.ddpm.config import PRESETS, DDPMConfig, Sampler
from sbi_vm.ddpm.estimator import DiffusionEstimator
from sbi_vm.ddpm.posterior import DDPMPosterior
from sbi_vm.ddpm.storage import support_transform
from sbi_vm.ddpm.training import Plan, train
from sbi_vm.errors import suggestion

__all__ = ["DDPM", "SilentTracker"]

_NO_PROPOSALS = (
    "DDPM trains on simulations from the prior only: it cannot correct for a proposal. Draw theta "
    "from the prior and leave `proposal` out, or use sbi's NPE for sequential inference."
)


class SilentTracker:
    """An sbi tracker that logs nothing, so that no `sbi-logs` folder appears."""

    log_dir = None

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    log_metric = log_metrics = log_params = add_figure = flush = _ignore


class DDPM(PosteriorEstimatorTrainer):
    """Posterior estimation with a conditional diffusion model.

    Args:
        prior: any continuous torch distribution.
        embedding_net: reads x, after scaling, and is trained with the rest.
        config: a `DDPMConfig`, or the name of a preset: "default" or "paper".
    """

    _neural_net: DiffusionEstimator | None

    def __init__(
        self,
        prior: Distribution | None = None,
        embedding_net: nn.Module | None = None,
        config: DDPMConfig | str = "default",
        device: str = "cpu",
        show_progress_bars: bool = True,
    ) -> None:
        if isinstance(config, str) and config not in PRESETS:
            raise ValueError(f"Unknown preset '{config}'. {suggestion(config, PRESETS)}")
        self.config = PRESETS[config] if isinstance(config, str) else config
        self._embedding_net, self._transform = embedding_net, support_transform(prior)
        super().__init__(
            prior,
            self._build,
            device,
            tracker=SilentTracker(),
            show_progress_bars=show_progress_bars,
        )

    def _build(self, theta: Tensor, x: Tensor) -> DiffusionEstimator:
        estimator = DiffusionEstimator(
            self.config,
            theta.shape[1:],
            x.shape[1:],
            self._transform,
            deepcopy(self._embedding_net),
        ).to(theta.device)
        estimator.fit_scalers(theta, x)
        return estimator

    def append_simulations(
        self, theta: Tensor, x: Tensor, proposal: Any = None, **kwargs: Any
    ) -> Self:
        """Add pairs whose theta was drawn from the prior. Rows with NaN in x are dropped."""
        if proposal is not None and proposal is not self._prior:
            raise NotImplementedError(_NO_PROPOSALS)
        if self._prior is not None and not isinstance(self._prior, ImproperEmpirical):
            inside = within_support(self._prior, torch.as_tensor(theta).to(self._device))
            if not inside.all():
                raise ValueError(
                    f"{int((~inside).sum())} rows of theta lie outside the prior, or are NaN. "
                    "Pass the prior that they were drawn from."
                )
        with warnings.catch_warnings():
            # sbi warns of trouble with z-scoring, which the robust scaler here does not have.
            warnings.filterwarnings("ignore", "Data has (constant|extreme)")
            return super().append_simulations(theta, x, **kwargs)

    def _log_prob_proposal_posterior(self, *args: Any) -> NoReturn:
        raise NotImplementedError(_NO_PROPOSALS)

    def train(
        self,
        training_batch_size: int | None = None,
        learning_rate: float | None = None,
        validation_fraction: float = 0.1,
        max_num_epochs: int | None = None,
        clip_max_norm: float | None = 1.0,
        retrain_from_scratch: bool = False,
        max_seconds: float | None = None,
        stop_after_epochs: int | None = None,
        show_train_summary: bool = False,
        resume_training: bool = True,
        force_first_round_loss: bool = True,
    ) -> DiffusionEstimator:
        """Train, or go on training, and return the estimator.

        The learning rate falls to zero over `max_num_epochs` or `max_seconds`, whichever ends
        first. Settings that are left out come from the config. Training stops early after
        `stop_after_epochs` without improvement, or else after a quarter of its budget without.
        The last two arguments are sbi's, and change nothing: a second call always goes on from
        the first, and there is only one loss.
        """
        if not self._theta_roundwise:
            raise RuntimeError("No simulations found. Call append_simulations() before train().")
        theta, x, _ = self.get_simulations()
        if len(theta) < 10:
            raise ValueError(f"Only {len(theta)} valid simulations were given. Simulate thousands.")
        if any(limit is not None and limit <= 0 for limit in (max_num_epochs, max_seconds)):
            raise ValueError("max_num_epochs and max_seconds must be positive.")
        if self._neural_net is None or retrain_from_scratch:
            self._neural_net = self._build(theta.to(self._device), x.to(self._device))
        plan = Plan(
            training_batch_size or self.config.batch_size,
            learning_rate or self.config.learning_rate,
            max_num_epochs or self.config.epochs,
            max_seconds,
            validation_fraction,
            clip_max_norm,
            stop_after_epochs,
        )
        estimator = self._neural_net.to(self._device)
        history = train(
            estimator, theta.to(self._device), x.to(self._device), plan, self._show_progress_bars
        )
        self._summary["training_loss"] += history.training_loss
        self._summary["validation_loss"] += history.validation_loss
        self._summary["epochs_trained"].append(history.epochs)
        self._summary["best_validation_loss"].append(min(history.validation_loss))
        if show_train_summary:
            print(self._describe_round(0, self._summary))
        return deepcopy(estimator)

    def build_posterior(
        self,
        density_estimator: DiffusionEstimator | None = None,
        prior: Distribution | None = None,
        sample_with: Literal["direct"] = "direct",
        sampler: Sampler | None = None,
        sampling_steps: int | None = None,
    ) -> DDPMPosterior:
        """An sbi posterior, with the config's sampler unless another is given."""
        if sample_with != "direct":
            raise ValueError("DDPM samples directly. Choose how with `sampler`, not `sample_with`.")
        estimator = deepcopy(density_estimator or self._neural_net)
        if estimator is None:
            raise RuntimeError("Nothing has been trained. Call train() before build_posterior().")
        changes = {"sampler": sampler, "sampling_steps": sampling_steps}
        changes = {key: value for key, value in changes.items() if value is not None}
        estimator.config = DDPMConfig.model_validate(estimator.config.model_dump() | changes)
        self._posterior = DDPMPosterior(estimator, prior or self._prior, device=self._device)
        return self._posterior
