"""Where tensors live."""

import torch
from torch.distributions import Distribution

from sbi_vm.errors import InputError
from sbi_vm.seeding import seeded

__all__ = ["available_device", "device_of"]


def available_device(name: str) -> str:
    """The full name of a device that this machine has."""
    try:
        return str(torch.zeros(1, device=name).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device '{name}' is not available. Use 'cpu', or install a torch that supports it."
        ) from error


def device_of(prior: Distribution | None) -> str:
    """Estimators train and sample where their prior draws."""
    with seeded(0):
        return "cpu" if prior is None else str(prior.sample().device)
