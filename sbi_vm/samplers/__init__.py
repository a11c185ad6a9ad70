"""Monte Carlo samplers. They know no physics."""

from sbi_vm.samplers.smc import SMCResult, sample_smc
from sbi_vm.samplers.target import Target

__all__ = ["SMCResult", "Target", "sample_smc"]
