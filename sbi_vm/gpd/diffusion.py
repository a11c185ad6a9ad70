"""H⁺ from the parametric double-distribution model, with a DDPM trained for the table at hand."""

from functools import partial

import pandas as pd
import torch

from sbi_vm.ddpm import DDPM
from sbi_vm.errors import InputError
from sbi_vm.gpd.batches import network_flavour
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.posterior import EnsembleOfGPDs
from sbi_vm.priors import DoubleDistributionPrior
from sbi_vm.simulators import DoubleDistributionSimulator

__all__ = ["fit_ddpm"]

_MAX_DATA = 2000
_COMPONENTS = 32
_DRAWS = 200


def fit_ddpm(data: GPDData, simulations: int = 200_000, progress: bool = True) -> EnsembleOfGPDs:
    """The network reads the leading principal components of the whitened table."""
    channel = Channel("H", network_flavour(data, "ddpm"))
    data = data.only([channel])
    if not 0 < len(data) <= _MAX_DATA:
        raise InputError(
            f"Method 'ddpm' takes 1 to {_MAX_DATA} data on H⁺, not {len(data)}. Use 'gaussian'."
        )
    prior = DoubleDistributionPrior()
    simulator = DoubleDistributionSimulator(data.functionals, data.noise.errors)
    white = data.noise.whiten(torch.eye(len(data), dtype=torch.float64))
    spread = simulator.mean(prior.sample((4000,))).double() @ white.T
    axes = torch.linalg.svd(spread - spread.mean(0), full_matrices=False).Vh[:_COMPONENTS]
    compress = (axes @ white).float()

    theta = prior.sample((simulations,))
    x = torch.cat([simulator.mean(chunk) @ compress.T for chunk in theta.split(2048)])
    inference = DDPM(prior, show_progress_bars=progress)
    inference.append_simulations(theta, x + torch.randn_like(x)).train(max_num_epochs=10)
    draws = inference.build_posterior().sample((_DRAWS,), compress @ data.values.float())
    losses = pd.DataFrame(
        {name: inference.summary[name] for name in ("training_loss", "validation_loss")}
    )
    return EnsembleOfGPDs({channel: partial(simulator.gpd, draws)}, {str(channel): losses})
