"""Posteriors for hadron physics, as a plugin for sbi."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sbi_vm.backends import workers
from sbi_vm.errors import InputError

if TYPE_CHECKING:
    from sbi_vm.amplitudes.closure.study import closure
    from sbi_vm.amplitudes.events.inspection import inspect
    from sbi_vm.amplitudes.fit import fit
    from sbi_vm.amplitudes.network.model import AmplitudeModel
    from sbi_vm.amplitudes.network.training import train
    from sbi_vm.amplitudes.sdme import fit_sdme
    from sbi_vm.ddpm import DDPM
    from sbi_vm.diagnostics.calibration import calibrate
    from sbi_vm.diagnostics.comparison import compare
    from sbi_vm.diagnostics.ensemble import Ensemble, train_ensemble
    from sbi_vm.gpd.cff import gpd_cff
    from sbi_vm.gpd.fit import gpd_fit
    from sbi_vm.papers.reproduce import reproduce
    from sbi_vm.pseudodata.angle_files import generate
    from sbi_vm.pseudodata.lab_files import generate_lab
    from sbi_vm.pseudodata.surrogate_training import train_surrogate
    from sbi_vm.tour import demo

__all__ = [
    "DDPM",
    "AmplitudeModel",
    "Ensemble",
    "InputError",
    "calibrate",
    "closure",
    "compare",
    "demo",
    "fit",
    "fit_sdme",
    "generate",
    "generate_lab",
    "gpd_cff",
    "gpd_fit",
    "inspect",
    "reproduce",
    "train",
    "train_ensemble",
    "train_surrogate",
    "workers",
]

# Imported on first use, because torch and sbi take seconds to load.
_MODULES = {
    "DDPM": "ddpm",
    "Ensemble": "diagnostics.ensemble",
    "calibrate": "diagnostics.calibration",
    "compare": "diagnostics.comparison",
    "train_ensemble": "diagnostics.ensemble",
    "demo": "tour",
    "fit": "amplitudes.fit",
    "fit_sdme": "amplitudes.sdme",
    "closure": "amplitudes.closure.study",
    "inspect": "amplitudes.events.inspection",
    "generate": "pseudodata.angle_files",
    "generate_lab": "pseudodata.lab_files",
    "AmplitudeModel": "amplitudes.network.model",
    "train": "amplitudes.network.training",
    "train_surrogate": "pseudodata.surrogate_training",
    "gpd_cff": "gpd.cff",
    "gpd_fit": "gpd.fit",
    "reproduce": "papers.reproduce",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sbi_vm' has no attribute {name!r}")
    return getattr(import_module(f"sbi_vm.{_MODULES[name]}"), name)
