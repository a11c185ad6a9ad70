"""A conditional denoising diffusion model with sbi's API. It knows no physics."""

from sbi_vm.ddpm.config import PRESETS, DDPMConfig
from sbi_vm.ddpm.estimator import DiffusionEstimator
from sbi_vm.ddpm.posterior import DDPMPosterior
from sbi_vm.ddpm.trainer import DDPM

__all__ = ["DDPM", "PRESETS", "DDPMConfig", "DDPMPosterior", "DiffusionEstimator"]
