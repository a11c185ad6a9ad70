"""Networks that any sbi estimator takes as its embedding net."""

from sbi_vm.embeddings.amplitudes import EventEmbedding, MomentEmbedding, PrecisionEmbedding
from sbi_vm.embeddings.table import TableEmbedding
from sbi_vm.gated import GatedMLP

__all__ = ["EventEmbedding", "GatedMLP", "MomentEmbedding", "PrecisionEmbedding", "TableEmbedding"]
