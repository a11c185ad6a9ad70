"""The training loop."""

import math
import time
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from sbi_vm.ddpm.estimator import DiffusionEstimator
from sbi_vm.ddpm.soap import SOAP
from sbi_vm.io.output import load_tensors, save_tensors
from sbi_vm.seeding import seeded

__all__ = ["History", "Plan", "train"]

_CHECKS = 40
_WARM_UP = 0.02
_VALIDATION_ROWS = 8192
_DEFAULT_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 100, 1000, 12_000
_PATIENCE = 10


@dataclass(frozen=True)
class Plan:
    """Training ends with the epochs or the seconds, whichever run out first."""

    batch_size: int
    learning_rate: float
    epochs: int | None
    max_seconds: float | None
    validation_fraction: float
    clip_max_norm: float | None
    stop_after_epochs: int | None

    def patience(self, epochs_per_check: float) -> float:
        """The checks without improvement after which training stops."""
        if self.stop_after_epochs is None:
            return _PATIENCE
        return self.stop_after_epochs / epochs_per_check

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
    seconds: float = 0.0


class _Validation:
    """Scores the mean of the weights since the last check, and remembers the best.

    The mean is free of the steps' noise, so a check from the middle of the schedule is usable.
    """

    def __init__(self, estimator: DiffusionEstimator, theta: Tensor, x: Tensor) -> None:
        self._estimator, self._theta, self._x = estimator, theta, x
        self._mean, self._count = deepcopy(estimator).eval(), 0
        self.best: dict[str, Tensor] | None = None
        self.checks_since_best, self.best_loss = 0, math.inf

    @torch.no_grad()
    def accumulate(self) -> None:
        self._count += 1
        pairs = zip(self._mean.parameters(), self._estimator.parameters(), strict=True)
        for mean, current in pairs:
            mean.lerp_(current, 1 / self._count)

    @torch.no_grad()
    def check(self) -> float:
        for mean, current in zip(self._mean.buffers(), self._estimator.buffers(), strict=True):
            mean.copy_(current)
        repeats = min(8, _VALIDATION_ROWS // len(self._theta))
        # The same noise every time, so that checks can be compared.
        with seeded(0):
            losses = [self._mean.validation_loss(self._theta, self._x) for _ in range(repeats)]
        loss, self._count = float(torch.cat(losses).mean()), 0
        self.checks_since_best += 1
        if loss < self.best_loss:
            self.best, self.best_loss = deepcopy(self._mean.state_dict()), loss
            self.checks_since_best = 0
        return loss


def _save(
    path: Path, estimator: DiffusionEstimator, best: dict[str, Tensor], history: History
) -> None:
    tensors = {f"best.{name}": tensor for name, tensor in best.items()}
    save_tensors(path, estimator.state_dict() | tensors, asdict(history))


def _restore(path: Path, estimator: DiffusionEstimator) -> tuple[dict[str, Tensor], History]:
    tensors, history = load_tensors(path)
    best = {name: tensors.pop(f"best.{name}") for name in estimator.state_dict()}
    estimator.load_state_dict(tensors)
    return best, History(**history)


def _batches(count: int, size: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count)[: count // size * size].split(size)


def train(
    estimator: DiffusionEstimator,
    theta: Tensor,
    x: Tensor,
    plan: Plan,
    progress: bool,
    checkpoint: Path | None = None,
) -> History:
    """Train in place, and keep the weights with the best validation loss.

    With a `checkpoint` file, training goes on from it, with the optimizer warmed up afresh.
    """
    resumed = checkpoint is not None and checkpoint.exists()
    best, history = _restore(checkpoint, estimator) if checkpoint and resumed else (None, History())
    start = time.monotonic() - history.seconds
    # A fixed split, so that a second call does not validate on what the first has learned.
    order = torch.randperm(len(theta), generator=torch.Generator().manual_seed(0))
    theta, x = estimator.scale_theta(theta)[order], estimator.scale_x(x)[order]
    held = min(_VALIDATION_ROWS, max(1, int(plan.validation_fraction * len(theta))))
    validation, theta, x = _Validation(estimator, theta[:held], x[:held]), theta[held:], x[held:]
    validation.best, validation.best_loss = best, min(history.validation_loss, default=math.inf)
    # Small sets need small batches, or each step would be a whole epoch.
    batch_size = min(plan.batch_size, max(len(theta) // 32, min(len(theta), 64)))
    steps_per_epoch = len(theta) // batch_size
    total_steps = plan.steps(steps_per_epoch)

    parameters = [parameter for parameter in estimator.parameters() if parameter.requires_grad]
    paper = estimator.config.recipe == "paper"
    # Weights forget over some ten epochs, so the more simulations, the less they are held back.
    decay = min(0.1, 1 / (10 * steps_per_epoch * plan.learning_rate))
    optimizer = (
        torch.optim.Adam(parameters, plan.learning_rate)
        if paper
        else SOAP(parameters, plan.learning_rate, decay)
    )
    first_step, losses = round(history.epochs * steps_per_epoch), []
    done = resumed_at = len(history.validation_loss) / _CHECKS
    layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    bar = tqdm(total=_CHECKS, desc="Training", disable=not progress, bar_format=layout)
    bar.update(len(history.validation_loss))
    estimator.train()
    for step, rows in enumerate(_batches(len(theta), batch_size), first_step + 1):
        if not paper:
            factor = min((done - resumed_at) / _WARM_UP + 0.02, 1 - done)
            optimizer.param_groups[0]["lr"] = plan.learning_rate * factor
        optimizer.zero_grad()
        loss = estimator.scaled_loss(theta[rows], x[rows]).mean()
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(parameters, plan.clip_max_norm or math.inf).isfinite():
            optimizer.step()
        validation.accumulate()
        losses.append(loss.detach())
        done = max(step / total_steps, (time.monotonic() - start) / (plan.max_seconds or math.inf))
        if done * _CHECKS >= len(history.validation_loss) + 1 or done >= 1:
            history.training_loss.append(float(torch.stack(losses).mean()))
            history.validation_loss.append(validation.check())
            history.epochs, losses = step / steps_per_epoch, []
            history.seconds = time.monotonic() - start
            if checkpoint and validation.best:
                _save(checkpoint, estimator, validation.best, history)
            bar.set_postfix(validation_loss=f"{history.validation_loss[-1]:.4f}", refresh=False)
            bar.update()
            patience = plan.patience(history.epochs / len(history.validation_loss))
            if done >= 1 or (validation.checks_since_best >= patience and not paper):
                break
    bar.close()
    if validation.best is None:
        raise RuntimeError("The loss was never finite. Check theta and x, or lower learning_rate.")
    estimator.load_state_dict(validation.best)
    estimator.eval().zero_grad()
    return history
