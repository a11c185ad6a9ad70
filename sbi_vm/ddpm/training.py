"""The training loop."""

import math
import time
from copy import deepcopy
from dataclasses import dataclass, field

import torch
from torch import Tensor
from tqdm.auto import tqdm

from sbi_vm.ddpm.estimator import DiffusionEstimator
from sbi_vm.ddpm.soap import SOAP
from sbi_vm.seeding import seeded

__all__ = ["History", "Plan", "train"]

_CHECKS = 40
_WARM_UP = 0.02
_VALIDATION_ROWS = 8192
_DEFAULT_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 50, 1000, 8000
_PATIENCE = 8


@dataclass(frozen=True)
class Plan:
    """Training ends with the epochs or the seconds, whichever run out first."""

    batch_size: int
    learning_rate: float
    epochs: int | None
    max_seconds: float | None
    validation_fraction: float
    clip_max_norm: float | None

    def steps(self, steps_per_epoch: int) -> float:
        if self.epochs is not None:
            return self.epochs * steps_per_epoch
        if self.max_seconds is not None:
            return math.inf
        return min(max(_DEFAULT_EPOCHS * steps_per_epoch, _FEWEST_STEPS), _MOST_STEPS)


@dataclass
class History:
    """One entry for each of the evenly spaced validation checks."""

    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    epochs: float = 0.0


@torch.no_grad()
def _validation_loss(estimator: DiffusionEstimator, theta: Tensor, x: Tensor) -> float:
    """With the same noise every time, so that checks can be compared."""
    repeats = min(8, _VALIDATION_ROWS // len(theta))
    with seeded(0):
        losses = [estimator.eval().scaled_loss(theta, x).mean() for _ in range(repeats)]
    estimator.train()
    return float(torch.stack(losses).mean())


def train(
    estimator: DiffusionEstimator, theta: Tensor, x: Tensor, plan: Plan, progress: bool
) -> History:
    """Train in place, and keep the weights with the best validation loss."""
    start = time.monotonic()
    order = torch.randperm(len(theta))
    theta, x = estimator.scale_theta(theta)[order], estimator.scale_x(x)[order]
    held = min(_VALIDATION_ROWS, max(1, int(plan.validation_fraction * len(theta))))
    validation, theta, x = (theta[:held], x[:held]), theta[held:], x[held:]
    # Small sets need small batches, or each step would be a whole epoch.
    batch_size = min(plan.batch_size, max(len(theta) // 16, min(len(theta), 64)))
    steps_per_epoch = len(theta) // batch_size
    total_steps = plan.steps(steps_per_epoch)

    parameters = [parameter for parameter in estimator.parameters() if parameter.requires_grad]
    constant_rate = estimator.config.recipe == "paper"
    optimizer = (torch.optim.Adam if constant_rate else SOAP)(parameters, lr=plan.learning_rate)
    history, losses, best, step, done = History(), [], None, 0, 0.0
    estimator.train()
    with tqdm(
        total=_CHECKS,
        desc="Training",
        disable=not progress,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
    ) as bar:
        while done < 1:
            if step % steps_per_epoch == 0:
                batches = torch.randperm(len(theta), device=theta.device).split(batch_size)
            rows = batches[step % steps_per_epoch]
            if not constant_rate:
                factor = min(done / _WARM_UP + 0.02, 1 - done)
                optimizer.param_groups[0]["lr"] = plan.learning_rate * factor
            optimizer.zero_grad()
            loss = estimator.scaled_loss(theta[rows], x[rows]).mean()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(parameters, plan.clip_max_norm or math.inf)
            if norm.isfinite():
                optimizer.step()
            losses.append(loss.detach())
            step += 1
            done = max(
                step / total_steps, (time.monotonic() - start) / (plan.max_seconds or math.inf)
            )
            if done * _CHECKS >= len(history.validation_loss) + 1 or done >= 1:
                history.training_loss.append(float(torch.stack(losses).mean()))
                history.validation_loss.append(score := _validation_loss(estimator, *validation))
                losses.clear()
                if score <= min(history.validation_loss, key=_nan_last):
                    best = deepcopy(estimator.state_dict())
                bar.set_postfix(validation_loss=f"{score:.4f}", refresh=False)
                bar.update()
    if best is None:
        raise RuntimeError("The loss was never finite. Check theta and x, or lower learning_rate.")
    estimator.load_state_dict(best)
    estimator.eval().zero_grad()
    history.epochs = step / steps_per_epoch
    return history


def _nan_last(loss: float) -> float:
    return math.inf if math.isnan(loss) else loss
