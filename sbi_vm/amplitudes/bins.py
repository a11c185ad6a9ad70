"""Fitting bins one by one, so that a bad one never costs the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sbi_vm.errors import InputError, TooFewEventsError
from sbi_vm.parallel import stream_tasks

__all__ = ["SkippedBin", "describe", "fit_each", "require_one"]


@dataclass(frozen=True)
class SkippedBin:
    number: int
    message: str
    bad_input: bool


def describe(kinematics: dict[str, float]) -> str:
    return ", ".join(f"{name} = {value:.4g}" for name, value in kinematics.items())


def _attempt[Fitted](function: Callable[[Any], Fitted], argument: Any) -> Fitted | Exception:
    if isinstance(argument, InputError):
        return argument
    try:
        return function(argument)
    except (InputError, torch.linalg.LinAlgError) as error:
        return error


def fit_each[Fitted](
    labels: Mapping[int, str],
    load: Callable[[int], Any],
    fit_bin: Callable[[Any], Fitted],
    stream: tuple[int, ...],
    description: str | None,
    finished: Callable[[int, Fitted], None] | None = None,
) -> tuple[dict[int, Fitted], list[SkippedBin]]:
    """`fit_bin(load(number))` for each bin. Only `fit_bin` runs on the workers.

    Args:
        description: of the progress bar, if there is to be one.
        finished: is told of each bin as soon as it is fitted.
    """
    numbers = list(labels)
    tasks = ((fit_bin, _attempt(load, number)) for number in numbers)
    outcomes = stream_tasks(_attempt, tasks, [(*stream, n) for n in numbers], description)
    found = {}
    skipped = []
    for number, outcome in zip(numbers, outcomes, strict=True):
        if isinstance(outcome, Exception):
            label = labels[number]
            message = f"Bin {number}{label and f' ({label})'} was not fitted. {outcome}"
            skipped.append(SkippedBin(number, message, not isinstance(outcome, TooFewEventsError)))
        else:
            found[number] = outcome
            if finished:
                finished(number, outcome)
    return found, skipped


def require_one[Fitted](fitted: dict[int, Fitted], skipped: list[SkippedBin]) -> list[Fitted]:
    if not fitted:
        first = max(skipped, key=lambda bin_: bin_.bad_input)
        raise InputError(first.message + (" No other bin could be fitted." if skipped[1:] else ""))
    return list(fitted.values())
