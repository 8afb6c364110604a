"""The Python side of the fake, functional and estimating modes, and modes that Python defines."""
