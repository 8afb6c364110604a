"""Loading and listing plugins."""

import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from keyrail import _core
from keyrail._modes.mode_stack import Block
from keyrail._tensors import methods

_GROUP = "[keyrail.plugins]"


class Plugin(NamedTuple):
    """A file that Keyrail tried to load. `error` is why it was refused, or None if it loaded."""

    name: str
    path: str
    error: str | None


# The entry points that did not lead to a file, of which the core therefore knows nothing.
_broken_entry_points: list[Plugin] = []


def load_plugin(path: str | os.PathLike[str]) -> Plugin:
    """Loads a plugin, for good. If it is refused, raises PluginError and leaves nothing of it."""
    plugin = Plugin(*_core.load_plugin(path))
    methods.add_device_tests()
    return plugin


def plugins() -> list[Plugin]:
    """Every candidate that Keyrail has tried to load, the refused ones included."""
    return [*map(Plugin._make, _core.list_plugins()), *_broken_entry_points]


def plugin_mode(key: str, instance: _core.Object) -> Block:
    """Turns a plugin's mode on, on this thread. One of that plugin's services makes `instance`."""
    if not isinstance(key, str) or not isinstance(instance, _core.Object):
        raise TypeError(
            f"plugin_mode: expected a key's name and a runtime object, not {key!r} and {instance!r}"
        )
    return Block((key, instance), gives=instance)


def _entry_point_files() -> Iterator[str]:
    """The entry_points.txt of each installed distribution that no earlier one shadows."""
    seen = set()
    for place, folder in enumerate(sys.path):
        try:
            # Python puts the working directory first, and plugins never come from there.
            if not os.path.isabs(folder) or (place == 0 and folder == os.getcwd()):
                continue
            names = sorted(name for name in os.listdir(folder) if name.endswith(".dist-info"))
        except (OSError, TypeError):
            continue
        for name in names:
            distribution = name.partition("-")[0].lower()
            if distribution not in seen:
                seen.add(distribution)
                yield f"{folder}/{name}/entry_points.txt"


def _entry_points() -> Iterator[tuple[str, str]]:
    # Merely importing importlib.metadata takes longer than the rest of `import keyrail`.
    for file in _entry_point_files():
        try:
            with open(file, "rb") as stream:
                text = stream.read().decode(errors="replace")
        except OSError:
            continue
        if _GROUP not in text:
            continue
        section = ""
        for line in map(str.strip, text.splitlines()):
            if line.startswith("["):
                section = line
            elif section == _GROUP and "=" in line and not line.startswith(("#", ";")):
                name, _, target = line.partition("=")
                yield name.strip(), target.strip()


def _resolve(target: str) -> str:
    """Finds `package:FILE.so`, or the path that `module:attribute` holds or returns."""
    import importlib.util

    module, _, attributes = map(str.strip, target.partition("[")[0].partition(":"))
    if attributes.endswith(".so"):
        # The package is not imported, so it may be the very one that is importing Keyrail.
        spec = importlib.util.find_spec(module)
        if spec is None or not spec.submodule_search_locations:
            raise ModuleNotFoundError(f"there is no package named {module!r}")
        return os.path.join(next(iter(spec.submodule_search_locations)), attributes)
    found: Any = importlib.import_module(module)
    for name in filter(None, attributes.split(".")):
        found = getattr(found, name)
    return os.fsdecode(found() if callable(found) else found)


def load_entry_points() -> None:
    """Loads the plugins that installed packages announce. Failures are recorded, not raised."""
    for name, target in _entry_points():
        try:
            load_plugin(_resolve(target))
        except _core.PluginError:
            continue  # The core has recorded why.
        except Exception as error:
            _broken_entry_points.append(Plugin(name, target, f"{type(error).__name__}: {error}"))
