"""What happens once, when the package is imported."""

import atexit
import os

import keyrail
from keyrail import _core, _pickling, autograd, fft, library, linalg, nn, random, typing
from keyrail._gradients import history
from keyrail._runtime import exports, plugins
from keyrail._tensors import methods, subclasses, symbolic_numbers


def start() -> None:
    atexit.register(_core.close_releases)
    os.register_at_fork(after_in_child=_core.restart_releases)
    symbolic_numbers.add_methods()
    methods.add_methods()
    subclasses.add_methods()
    history.add_methods()
    methods.add_device_tests()
    # A Python function around it would add 40% to a small call on tensors.
    nn.linear = _core.make_shortcut("linear", nn.__name__, nn.linear)
    for module in (keyrail, fft, linalg, nn):
        exports.add_operators(module)
    for module in (autograd, fft, library, linalg, nn, random, typing):
        # What a module imports for itself is no part of its interface.
        vars(module)["__dir__"] = module.__all__.copy
    _pickling.keep_names(keyrail, autograd, nn)
    plugins.load_entry_points()
    if device := os.environ.get("KEYRAIL_DEFAULT_DEVICE"):
        try:
            _core.set_default_device(device)
        except (ValueError, _core.DeviceError) as error:
            error.add_note(f"The environment sets KEYRAIL_DEFAULT_DEVICE={device}.")
            raise
