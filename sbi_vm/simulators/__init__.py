"""Physics only: parameters in, observables out."""

from sbi_vm.simulators.gpd.simulators import BasisSimulator, DoubleDistributionSimulator
from sbi_vm.simulators.vector_meson.amortized import EventSimulator, FamilySimulator
from sbi_vm.simulators.vector_meson.precision import PrecisionSimulator
from sbi_vm.simulators.vector_meson.simulator import VectorMesonSimulator

__all__ = [
    "BasisSimulator",
    "DoubleDistributionSimulator",
    "EventSimulator",
    "FamilySimulator",
    "PrecisionSimulator",
    "VectorMesonSimulator",
]
