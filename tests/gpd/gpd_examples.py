"""Small tables from the GK model."""

import numpy as np
import pandas as pd
import torch
from typer.testing import CliRunner

from sbi_vm import gpd_cff
from sbi_vm.cli import app
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import mellin_moment

POINTS = pd.DataFrame(
    {"xi": np.tile(np.geomspace(0.08, 0.3, 6), 2), "t": np.repeat([-0.4, -0.7], 6), "Q2": 4.0}
)
AT = pd.DataFrame({"x": np.linspace(0.8, 0.05, 16), "xi": 0.15, "t": -0.5, "Q2": 4.0})


def tensors(frame, *names):
    return torch.tensor(frame[list(names)].to_numpy(float)).T


def truth(at, *arguments):
    return goloskokov_kroll(*arguments)(*tensors(at, "x", "xi", "t", "Q2")).numpy()


def moments(orders, gpd="H", flavour=None):
    tables = []
    for n in orders:
        model = goloskokov_kroll(gpd, flavour or "charge-weighted", n % 2 == gpd.endswith("t"))
        value = mellin_moment(model, n, *tensors(POINTS, "xi", "t", "Q2")).numpy()
        tables.append(
            POINTS.assign(n=n, value=value, err=0.03 * abs(value), gpd=gpd, flavour=flavour)
        )
    return pd.concat(tables)


def cff_table(gpds=("H",), points=POINTS):
    """Without noise, but with errors of 5% of each CFF's modulus."""
    model, table = gpd_cff(points), points.copy()
    for gpd in gpds:
        for part in ("Re", "Im"):
            table[part + gpd] = model[part + gpd]
            table[f"{part}{gpd}_err"] = 0.05 * np.hypot(model[f"Re{gpd}"], model[f"Im{gpd}"])
    return table


def run(*arguments):
    return CliRunner().invoke(app, ["gpd", *map(str, arguments)], catch_exceptions=False)
