"""The weight of an MC row, from how the sample was generated."""

import math
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from sbi_vm.amplitudes.column_names import TRUE
from sbi_vm.amplitudes.events.columns import EventColumns
from sbi_vm.amplitudes.settings import Analysis, GeneratedSettings, RunSettings
from sbi_vm.errors import InputError
from sbi_vm.io.expressions import Expression
from sbi_vm.io.tables import Table
from sbi_vm.simulators.vector_meson.kinematics import MESONS, photon_flux, production_frame

__all__ = ["GeneratedSample"]

_POINTS = 2**17
_MOST_OUTSIDE = 0.2


class GeneratedSample:
    """Supplies flux, phase space and branching ratio, so that cross sections come in nb/GeV²."""

    def __init__(self, generated: GeneratedSettings, analysis: Analysis, run: RunSettings) -> None:
        self._generated, self._analysis, self._run = generated, analysis, run
        self._meson, self._density = MESONS[analysis.meson], Expression(generated.density)
        self._ranges = {"Q2": generated.Q2, "xB": generated.xB, "minus_t": generated.minus_t}

    @cached_property
    def _integral(self) -> float:
        """Of the density, over the physical part of the ranges and over dcosθ dφ dΦ/2π."""
        azimuths = dict.fromkeys(("phi_decay", "phi_prod", "phi_spin"), (-math.pi, math.pi))
        ranges = self._ranges | {"cos_theta": (-1.0, 1.0)} | azimuths
        low, high = torch.tensor(list(ranges.values()), dtype=torch.float64).T
        uniform = torch.quasirandom.SobolEngine(len(ranges), scramble=True, seed=0).draw(_POINTS)
        points = low + (high - low) * uniform
        defaults = Analysis(
            meson=self._analysis.meson, lepton=self._analysis.lepton, run=[self._run]
        )
        table = Table("[run.generated]", pd.DataFrame(points.numpy(), columns=list(ranges)))
        columns = EventColumns(table, defaults, self._run)
        cos = production_frame(points[:, 0], points[:, 1], self._meson).cos_angle(-points[:, 2])
        allowed = (cos.abs() <= 1).numpy() & (columns("epsilon") > 0)
        for cut in self._generated.cuts:
            allowed &= Expression(cut)(columns) != 0
        if not allowed.any():
            raise InputError("[run.generated]: no physical event lies in its ranges. Check them.")
        if self._generated.density_mean is None:
            for name in self._density.columns:
                columns.require(name, "For a density from another column, give 'density_mean'.")
        density = self._generated.density_mean or self._density(columns)
        return 4 * math.pi * float((high - low)[:3].prod()) * np.where(allowed, density, 0).mean()

    def weights(self, columns: EventColumns, kept: np.ndarray) -> np.ndarray:
        if "weight" in columns.table:
            raise InputError(
                f"{columns.table.label} has a 'weight' column, but [run.generated] sets the "
                "weights too. List it in ignore_columns, or map it to 'radiative_weight' if it is "
                "a further factor."
            )
        for name, (low, high) in self._ranges.items():
            columns.require(name, "The table [run.generated] needs it.")
            values = columns(name + TRUE)[kept]
            if np.sum((values < low) | (values > high)) > _MOST_OUTSIDE * len(values):
                raise InputError(
                    f"{columns.table.label}: many rows have {name} outside the range {low:g} to "
                    f"{high:g} of [run.generated]. Correct that range."
                )
        Q2, xB = (torch.tensor(columns(name + TRUE)) for name in ("Q2", "xB"))
        flux = photon_flux(Q2, xB, columns.beam_energy(TRUE)).numpy()
        branching = self._analysis.branching_ratio or self._meson.branching_ratio
        density = self._density(lambda name: columns(name + TRUE))
        if np.any(kept & (density < 0)):
            raise InputError(
                f"{columns.table.label}: the density '{self._density.text}' of [run.generated] is "
                "negative in some rows. Correct it."
            )
        with np.errstate(all="ignore"):
            return flux * branching * self._integral / (self._generated.events * density)
