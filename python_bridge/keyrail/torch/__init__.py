"""Runs PyTorch's models on Keyrail's devices. Only this package imports PyTorch.

fast = torch.compile(model, backend="keyrail", options={"device": "mtia"})
graph = keyrail.torch.from_exported(torch.export.export(model, (x,)))
"""

import sys as _sys

try:
    import torch as _torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "keyrail.torch needs PyTorch; install it with `pip install torch`", name="torch"
    ) from None

if _torch.__version__ < (2, 11):
    raise ImportError(f"keyrail.torch needs PyTorch 2.11 or later, not {_torch.__version__}")

from keyrail import _pickling
from keyrail.torch import _lowerings  # noqa: F401
from keyrail.torch._backend import backend
from keyrail.torch._custom import lowering
from keyrail.torch._device.slot import device, to_keyrail, to_torch
from keyrail.torch._exported import from_exported
from keyrail.torch._quantize import quantize
from keyrail.torch._table import UnsupportedError
from keyrail.torch._weights import refresh_weights

__all__ = [
    "UnsupportedError",
    "backend",
    "device",
    "from_exported",
    "lowering",
    "quantize",
    "refresh_weights",
    "to_keyrail",
    "to_torch",
]
_pickling.rename_members(_sys.modules[__name__])

# An installed package is found by its entry point, and PyTorch refuses a second registration.
if "keyrail" not in _torch.compiler.list_backends():
    _torch._dynamo.register_backend(backend, name="keyrail")
