"""Tells when PyTorch is tracing for Keyrail, so that all its other tracing is left as it is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch._dynamo import symbolic_convert

_is_inside = ContextVar("is_inside", default=False)


@contextmanager
def own_tracing() -> Iterator[None]:
    token = _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)


def is_own_tracing() -> bool:
    """Dynamo traces before it calls any backend, so it is asked which one it will call."""
    if _is_inside.get():
        return True
    if (translator := getattr(symbolic_convert.tls, "current_tx", None)) is None:
        return False
    wrapper = translator.output.compiler_fn
    backend = getattr(wrapper, "compiler_fn", wrapper)
    return str(getattr(backend, "__module__", "")).startswith("keyrail.")
