"""Posteriors for hadron physics, as a plugin for sbi."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sbi_vm.errors import InputError

if TYPE_CHECKING:
    from sbi_vm.amplitudes.demo import demo
    from sbi_vm.amplitudes.fit import fit
    from sbi_vm.amplitudes.generate import generate
    from sbi_vm.amplitudes.sdme import fit_sdme
    from sbi_vm.ddpm import DDPM

__all__ = ["DDPM", "InputError", "demo", "fit", "fit_sdme", "generate"]

# Imported on first use, because torch and sbi take seconds to load.
_MODULES = {
    "DDPM": "ddpm",
    "demo": "amplitudes.demo",
    "fit": "amplitudes.fit",
    "fit_sdme": "amplitudes.sdme",
    "generate": "amplitudes.generate",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sbi_vm' has no attribute {name!r}")
    return getattr(import_module(f"sbi_vm.{_MODULES[name]}"), name)
