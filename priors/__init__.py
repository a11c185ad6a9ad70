"""Priors, as torch distributions with a true `support`."""

from sbi_vm.priors.amplitude import AmplitudePrior

__all__ = ["AmplitudePrior"]
