"""Python 3.11 cannot run Keyrail in a subinterpreter."""

import _xxsubinterpreters as interpreters

import pytest

import keyrail as kr


def test_a_subinterpreter_is_refused_and_the_main_one_goes_on():
    other = interpreters.create(isolated=False)
    with pytest.raises(interpreters.RunFailedError, match=r"ImportError.*needs Python 3\.12"):
        interpreters.run_string(other, "import keyrail")
    interpreters.destroy(other)
    with kr.library.impl("negative", "cpu", lambda x: x * 5):
        assert (-kr.ones(())).item() == 5
