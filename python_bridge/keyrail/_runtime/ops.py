"""`keyrail.ops`: every operator, by name."""

from collections.abc import Callable, Iterator
from typing import Any

from keyrail import _core
from keyrail._core import Operator


class Namespace:
    """The operators of one namespace: `ops.add`, `ops.add.out`, `ops.demo.square`, `ops["add"]`.

    Iterating gives every operator in it and below it, by name.
    """

    def __init__(self, prefix: str = "") -> None:
        self.__prefix = prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Namespace__")):
            raise AttributeError(name)
        found: Operator | Namespace | None = _core.find_op(self.__prefix + name)
        if found is None:
            found = Namespace(f"{self.__prefix}{name}::")
            if not any(found):
                raise AttributeError(f"no plugin defines the operator {self.__prefix + name!r}")
        setattr(self, name, found)
        return found

    def __getitem__(self, name: str) -> Operator:
        op = _core.find_op(self.__prefix + name)
        if op is None:
            raise KeyError(self.__prefix + name)
        return op

    def __contains__(self, op: Operator | str) -> bool:
        name = self.__prefix + op if isinstance(op, str) else op.name
        return name.startswith(self.__prefix) and _core.find_op(name) is not None

    def __iter__(self) -> Iterator[Operator]:
        return (op for op in _core.list_ops() if op.name.startswith(self.__prefix))

    def __dir__(self) -> list[str]:
        names = {op.name.removeprefix(self.__prefix) for op in self}
        return sorted(names | {name.partition("::")[0] for name in names})

    def __repr__(self) -> str:
        return f"<operators {self.__prefix}*>"


ops = Namespace()


def function_of(name: str) -> Callable[..., Any]:
    """The quickest way to call an operator, for a public function that does more than that."""
    return _core.make_function(name, "keyrail")
