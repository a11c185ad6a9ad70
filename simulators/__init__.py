"""Physics only: parameters in, observables out."""

from sbi_vm.simulators.gpd.simulators import BasisSimulator, DoubleDistributionSimulator
from sbi_vm.simulators.vector_meson.simulator import VectorMesonSimulator

__all__ = ["BasisSimulator", "DoubleDistributionSimulator", "VectorMesonSimulator"]
