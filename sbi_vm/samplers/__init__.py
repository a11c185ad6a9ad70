"""Monte Carlo samplers. They know no physics."""

from sbi_vm.samplers.chains import Draws
from sbi_vm.samplers.correction import Corrected, ImportanceCheck, correct
from sbi_vm.samplers.smc import sample_smc
from sbi_vm.samplers.target import Target

__all__ = ["Corrected", "Draws", "ImportanceCheck", "Target", "correct", "sample_smc"]
