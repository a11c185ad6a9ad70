import pytest
import torch

from sbi_vm.simulators.vector_meson.amplitudes import TIERS


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=TIERS.values(), ids=TIERS)
def tier(request):
    return request.param
