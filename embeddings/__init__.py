"""Networks that any sbi estimator takes as its embedding net."""

from sbi_vm.embeddings.gated import GatedMLP

__all__ = ["GatedMLP"]
