import pytest
import torch

import keyrail.torch


@pytest.fixture(autouse=True, scope="session")
def adapter():
    """If it does not compile, the tests should not each try again."""
    keyrail.torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "mtia"])
def device(request):
    return keyrail.torch.device(request.param)


@pytest.fixture
def mtia():
    return keyrail.torch.device("mtia")
