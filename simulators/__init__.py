"""Physics only: parameters in, observables out."""

from sbi_vm.simulators.vector_meson.simulator import VectorMesonSimulator

__all__ = ["VectorMesonSimulator"]
