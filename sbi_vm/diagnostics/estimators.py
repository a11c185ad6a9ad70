"""The estimators that `compare` knows by name, each with its own default settings."""

import io
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from sbi.inference import FMPE, NPE, NPSE
from sbi.neural_nets import MAFConfig, NSFConfig
from torch import Tensor
from torch.distributions import Distribution

from sbi_vm.ddpm.trainer import DDPM, SilentTracker
from sbi_vm.devices import device_of

__all__ = ["ESTIMATORS", "TrainerFactory", "train_within"]

TrainerFactory = Callable[[Distribution], Any]


def _quiet(prior: Distribution) -> dict[str, Any]:
    return {"device": device_of(prior), "tracker": SilentTracker(), "show_progress_bars": False}


ESTIMATORS: dict[str, TrainerFactory] = {
    "ddpm": lambda prior: DDPM(prior, device=device_of(prior), show_progress_bars=False),
    "maf": lambda prior: NPE(prior, MAFConfig(), **_quiet(prior)),
    "nsf": lambda prior: NPE(prior, NSFConfig(), **_quiet(prior)),
    "fmpe": lambda prior: FMPE(prior, **_quiet(prior)),
    "npse": lambda prior: NPSE(prior, **_quiet(prior)),
}


def train_within(trainer: Any, theta: Tensor, x: Tensor, max_seconds: float | None) -> bool:
    """Train to the trainer's own end, or until the time is up. Returns whether it was cut short."""
    start = time.monotonic()

    def out_of_time() -> bool:
        return max_seconds is not None and time.monotonic() - start >= max_seconds

    with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.filterwarnings("ignore", "Data has (constant|extreme)")
        trainer.append_simulations(theta, x)
        if isinstance(trainer, DDPM):
            trainer.train(max_seconds=max_seconds)
        else:
            # sbi's loop has no clock. With no patience left, it stops at its best weights.
            converged = trainer._converged
            trainer._converged = lambda patience: converged(0 if out_of_time() else patience)
            trainer.train()
            del trainer._converged
    return out_of_time()
