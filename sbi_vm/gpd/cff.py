"""Compton form factors of a model, as a table."""

from typing import Literal, get_args

import pandas as pd
import torch

from sbi_vm.errors import InputError, suggestion
from sbi_vm.gpd.data import to_tensor
from sbi_vm.gpd.tables import read_kinematics
from sbi_vm.io.tables import Source
from sbi_vm.simulators.gpd.goloskokov_kroll import LOWEST_Q2, GPDName, goloskokov_kroll, pion_pole
from sbi_vm.simulators.gpd.operators import compton_form_factor, is_physical
from sbi_vm.simulators.gpd.spectator import spectator

__all__ = ["gpd_cff"]


def gpd_cff(points: Source, model: Literal["gk", "spectator"] = "gk") -> pd.DataFrame:
    """The columns xi, t and Q2, then the LO CFFs that the model has. `ReEt` has the pion pole.

    `attrs["unphysical"]` lists the rows, from 1, whose |t| is below its kinematic minimum, and
    `attrs["notes"]` names the columns that were not used. GK needs Q² ≥ 1 GeV².
    """
    models = {
        "gk": {n: goloskokov_kroll(n) for n in get_args(GPDName)},
        "spectator": {"H": spectator()},
    }
    if model not in models:
        raise InputError(f"Unknown model '{model}'. {suggestion(model, models)}")
    table = read_kinematics(points, LOWEST_Q2 if model == "gk" else 0)
    kinematics = to_tensor(table).T
    for name, gpd in models[model].items():
        parts = [
            compton_form_factor(gpd, xi, t, Q2, name.endswith("t"))
            for xi, t, Q2 in kinematics.split(256, 1)
        ]
        values = torch.cat(parts) + (pion_pole(kinematics[0], kinematics[1]) if name == "Et" else 0)
        table[f"Re{name}"], table[f"Im{name}"] = values.real.numpy(), values.imag.numpy()
    table.attrs["unphysical"] = (
        (~is_physical(kinematics[0], kinematics[1])).nonzero()[:, 0] + 1
    ).tolist()
    return table
