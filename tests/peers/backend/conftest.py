import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """PyTorch stops compiling a function, such as a module's `forward`, after a few variants."""
    torch.manual_seed(0)
    torch._dynamo.reset_code_caches()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
