"""Ensembles of posteriors, and where their variance comes from."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import pandas as pd
import torch
from sbi.inference.posteriors.ensemble_posterior import EnsemblePosterior
from torch import Tensor
from torch.distributions import Distribution

from sbi_vm.ddpm import DDPM
from sbi_vm.diagnostics.draws import Simulator, draw, parameter_names, simulate
from sbi_vm.errors import MOST_SIMULATIONS, require_within
from sbi_vm.parallel import run_tasks
from sbi_vm.seeding import seeded

__all__ = ["Ensemble", "train_ensemble"]


class Ensemble(EnsemblePosterior):
    """An equal mixture of sbi posteriors.

    Args:
        members: one list for each training sample, of posteriors that differ in initialization.
    """

    def __init__(self, members: Sequence[Sequence[Any]]) -> None:
        if len({len(group) for group in members}) != 1 or not members[0]:
            raise ValueError(
                "Give the same number of members, at least 1, for each training sample."
            )
        self.members = members
        flat = [posterior for group in members for posterior in group]
        super().__init__(flat, theta_transform=flat[0].theta_transform)

    def variance_budget(self, x: Tensor, num_draws: int = 2000) -> pd.DataFrame:
        """The variance of each parameter for one observation, by source.

        `statistical` is the mean variance of a member, and `model` the variance of the members'
        means. That splits into `initialization` and `training_sample`, by a nested analysis of
        variance, if there are at least two of each; otherwise those columns are NaN.
        """
        x = self._process_x(x)
        self._check_num_observations(len(x))
        draws = torch.stack([draw(member, x, num_draws)[:, 0] for member in self.posteriors])
        draws = draws.double().unflatten(0, (len(self.members), -1))
        samples, repeats = draws.shape[:2]
        means, statistical = draws.mean(2), draws.var(2).mean((0, 1))
        noise, unknown = statistical / num_draws, torch.full_like(statistical, torch.nan)
        columns = {"model": unknown, "initialization": unknown, "training_sample": unknown}
        if samples > 1 and repeats > 1:
            within = means.var(1).mean(0)
            columns["initialization"] = (within - noise).clamp(min=0)
            columns["training_sample"] = (means.mean(1).var(0) - within / repeats).clamp(min=0)
            columns["model"] = columns["initialization"] + columns["training_sample"]
        elif samples * repeats > 1:
            columns["model"] = (means.flatten(0, 1).var(0) - noise).clamp(min=0)
        table = {
            name: values.numpy() for name, values in {"statistical": statistical, **columns}.items()
        }
        return pd.DataFrame(table, parameter_names(self.prior, len(statistical)))


def train_ensemble(
    prior: Distribution,
    simulator: Simulator,
    num_simulations: int,
    *,
    samples: int = 2,
    initializations: int = 2,
    trainer: Callable[[Distribution], Any] = DDPM,
    seed: int = 0,
    **train_options: Any,
) -> Ensemble:
    """Train `initializations` members on each of `samples` independent sets of simulations."""
    require_within("members", samples * initializations, 1, 1000)
    require_within("simulations", num_simulations, 100, MOST_SIMULATIONS)

    def member(theta: Tensor, x: Tensor) -> Any:
        inference = trainer(prior)
        inference.append_simulations(theta, x).train(**train_options)
        return inference.build_posterior()

    tasks = []
    for sample in range(samples):
        with seeded(seed, sample):
            tasks += [simulate(simulator, prior.sample((num_simulations,)))] * initializations
    streams = [(seed, *divmod(number, initializations)) for number in range(len(tasks))]
    trained = iter(run_tasks(member, tasks, streams, None))
    return Ensemble([list(islice(trained, initializations)) for _ in range(samples)])
