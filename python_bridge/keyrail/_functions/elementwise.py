"""The parts of a complex tensor."""

from keyrail._operators import imag, real

__all__ = ["imag", "real"]
