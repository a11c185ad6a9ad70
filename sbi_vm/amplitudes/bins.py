"""Fitting bins one by one, so that a bad one never costs the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from sbi_vm.errors import InputError
from sbi_vm.io.checkpoints import Checkpoints
from sbi_vm.parallel import stream_tasks

__all__ = ["SkippedBin", "TooFewEventsError", "describe", "fit_each", "require_one"]

Fitted = TypeVar("Fitted")


class TooFewEventsError(InputError):
    """A bin that is too thin to fit, although nothing is wrong with the files."""


@dataclass(frozen=True)
class SkippedBin:
    number: int
    message: str
    bad_input: bool


def describe(kinematics: dict[str, float]) -> str:
    return ", ".join(f"{name} = {value:.4g}" for name, value in kinematics.items())


def _attempt(function: Callable[[Any], Fitted], argument: Any) -> Fitted | Exception:
    if isinstance(argument, InputError):
        return argument
    try:
        return function(argument)
    except (InputError, torch.linalg.LinAlgError) as error:
        return error


def fit_each(
    labels: list[str],
    load: Callable[[int], Any],
    fit_bin: Callable[[Any], Fitted],
    stream: tuple[int, ...],
    description: str | None,
    checkpoints: Checkpoints | None = None,
) -> tuple[dict[int, Fitted], list[SkippedBin]]:
    """`fit_bin(load(number))` for each bin. Only `fit_bin` runs on the workers.

    Args:
        description: of the progress bar, if there is to be one.
        checkpoints: finished bins are saved there, and not fitted again.
    """
    saved = checkpoints.within(stream) if checkpoints else None
    found = {number: saved.load(number) if saved else None for number in range(len(labels))}
    missing = [number for number, bin_ in found.items() if bin_ is None]
    tasks = ((fit_bin, _attempt(load, number)) for number in missing)
    outcomes = stream_tasks(_attempt, tasks, [(*stream, n) for n in missing], description)
    skipped = []
    for number, outcome in zip(missing, outcomes, strict=True):
        if isinstance(outcome, Exception):
            label = labels[number]
            message = f"Bin {number}{label and f' ({label})'} was not fitted. {outcome}"
            skipped.append(SkippedBin(number, message, not isinstance(outcome, TooFewEventsError)))
        else:
            found[number] = outcome
            if saved:
                saved.save(number, outcome)
    return {number: bin_ for number, bin_ in found.items() if bin_ is not None}, skipped


def require_one(fitted: dict[int, Fitted], skipped: list[SkippedBin]) -> list[Fitted]:
    if not fitted:
        first = max(skipped, key=lambda bin_: bin_.bad_input)
        raise InputError(first.message + (" No other bin could be fitted." if skipped[1:] else ""))
    return list(fitted.values())
