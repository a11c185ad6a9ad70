"""Two moons and SLCP, as Lueckmann et al. (2021) define and score them."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sbi.utils import BoxUniform
from torch import Tensor


def two_moons(theta: Tensor) -> Tensor:
    angle = math.pi * (torch.rand(len(theta)) - 0.5)
    radius = 0.1 + 0.01 * torch.randn(len(theta))
    first, second = theta.T / math.sqrt(2)
    return torch.stack(
        [
            radius * angle.cos() + 0.25 - (first + second).abs(),
            radius * angle.sin() + second - first,
        ],
        1,
    )


def slcp(theta: Tensor) -> Tensor:
    mean, scale, rho = theta[:, None, :2], theta[:, 2:4] ** 2, theta[:, 4].tanh()
    covariance = (
        scale[:, :, None] * scale[:, None] * torch.where(torch.eye(2) > 0, 1, rho[:, None, None])
    )
    factor = torch.linalg.cholesky(covariance.double() + 1e-6 * torch.eye(2)).float()
    return (mean + torch.randn(len(theta), 4, 2) @ factor.mT).flatten(1)


TASKS = {
    "two_moons": (BoxUniform(-torch.ones(2), torch.ones(2)), two_moons),
    "slcp": (BoxUniform(-3 * torch.ones(5), 3 * torch.ones(5)), slcp),
}


def references(data: Path, task: str) -> tuple[Tensor, Tensor]:
    """Observations 1 to 3, and their reference draws as (draw, observation, parameter)."""

    def read(name: str) -> Tensor:
        tables = [pd.read_csv(data / "sbibm" / task / number / name) for number in "123"]
        return torch.from_numpy(np.stack(tables, 1)).float()

    return read("observation.csv")[0], read("reference_posterior_samples.csv.bz2")
