"""A prior and a simulator, chosen by name on the command line."""

import json
import runpy
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from sbi.utils.user_input_checks_utils import move_distribution_to_device
from torch.distributions import Distribution

from sbi_vm.amplitudes.simulator_likelihood import ExactSimulatorPosterior
from sbi_vm.devices import available_device, device_of
from sbi_vm.diagnostics.draws import Simulator
from sbi_vm.errors import InputError, suggestion
from sbi_vm.gpd.linear import ExactBasisPosterior
from sbi_vm.priors import AmplitudePrior, BasisPrior, DoubleDistributionPrior
from sbi_vm.priors.amplitude import PriorKind
from sbi_vm.simulators import BasisSimulator, DoubleDistributionSimulator, VectorMesonSimulator
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import Functionals, Kind
from sbi_vm.simulators.vector_meson.amplitudes import TIERS

__all__ = ["Task", "load_task", "trained_prior"]

_GPD_TASKS = ("gpd-basis", "gpd-dd")


@dataclass(frozen=True)
class Task:
    """`exact` is the exact posterior, where one is known."""

    prior: Distribution
    simulator: Simulator
    exact: Any = None


def load_task(name: str, device: str = "cpu", kind: PriorKind = "physical") -> Task:
    """A built-in simulator, or a Python file with `prior`, `simulator` and maybe `exact`.

    Args:
        kind: of the prior of a built-in amplitude simulator.
    """
    device, task = available_device(device), _task_named(name, kind)
    if device == "cpu":
        return task
    if name.endswith(".py"):
        own, home = task.simulator, device_of(task.prior)
        task = replace(task, simulator=lambda theta: own(theta.to(home)))
    return replace(task, prior=move_distribution_to_device(task.prior, device))


def trained_prior(model: Path) -> PriorKind:
    """The kind of amplitude prior that a saved DDPM was trained on."""
    # Loading the model reports what is wrong with its folder.
    with suppress(OSError, ValueError):
        # The first models did not name it, and had this one by default.
        return json.loads((model / "model.json").read_bytes()).get("prior_kind") or "hierarchical"
    return "physical"


def _task_named(name: str, kind: PriorKind) -> Task:
    if name in TIERS:
        prior, simulator = AmplitudePrior(name, kind), VectorMesonSimulator(name)
        return Task(prior, simulator, ExactSimulatorPosterior(simulator, prior))
    if name in _GPD_TASKS:
        return _gpd_task(name)
    if not name.endswith(".py"):
        raise InputError(
            f"Unknown simulator '{name}'. {suggestion(name, [*TIERS, *_GPD_TASKS, 'FILE.py'])}"
        )
    if not Path(name).is_file():
        raise InputError(f"{name}: no such file. Check the path.")
    defined = runpy.run_path(name)
    for required in ("prior", "simulator"):
        if required not in defined:
            raise InputError(f"{name}: '{required}' is not defined. Define it at the top level.")
    return Task(defined["prior"], defined["simulator"], defined.get("exact"))


def _gpd_task(name: str) -> Task:
    """Re, Im and moments 2, 4 and 6 at 20 points, with errors of 5% of the GK model's values."""
    xi, t = torch.cartesian_prod(torch.linspace(0.05, 0.25, 5), torch.linspace(-0.7, -0.25, 4)).T
    data = Functionals.grid([Kind.REAL, Kind.IMAGINARY, 2, 4, 6], xi, t, torch.tensor(4.0))
    values = data(goloskokov_kroll()).abs()
    # Re passes through zero, so it gets the error of Im.
    values[data.kind == Kind.REAL] = values[data.kind == Kind.IMAGINARY]
    if name == "gpd-dd":
        return Task(DoubleDistributionPrior(), DoubleDistributionSimulator(data, 0.05 * values))
    simulator = BasisSimulator(data, 0.05 * values)
    return Task(BasisPrior(), simulator, ExactBasisPosterior(simulator))
