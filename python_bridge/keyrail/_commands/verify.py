"""`keyrail verify`: runs a call that `kr.verify` has saved, and checks it again."""

import argparse
import sys
from contextlib import nullcontext

import keyrail as kr

# What an operator raises for operands that it cannot take.
_REFUSALS = (ValueError, TypeError, LookupError, ArithmeticError)


def _is_refused_by_cpu_too(file: str, refusal: Exception) -> bool:
    try:
        with kr.no_compile():
            kr.load_graph(file)()
    except _REFUSALS as error:
        return type(error) is type(refusal)
    return False


def repeat_call(arguments: argparse.Namespace) -> int:
    """Returns 0 if the device agrees with the CPU, 1 if not, and 2 if nothing was checked."""
    import tempfile
    import warnings

    from keyrail._graphs.picture import printable

    try:
        for path in arguments.plugin:
            kr.load_plugin(path)
        graph = kr.load_graph(arguments.file, arguments.device)
        if graph.inputs:
            raise ValueError(f"{arguments.file} takes arguments, so kr.verify did not save it")
        with (
            tempfile.TemporaryDirectory() as scratch,  # The call has been saved once already.
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "verify: .* ran nothing")  # That is said below.
            verification = kr.verify(arguments.device, folder=scratch)
            try:
                with verification, kr.no_compile() if arguments.no_compile else nullcontext():
                    graph()
            except _REFUSALS as refusal:
                if not _is_refused_by_cpu_too(arguments.file, refusal):
                    raise
                why = printable(str(refusal))
                print(f"{verification.device} agrees with the CPU, which also fails: {why}")
                return 0
    except kr.VerificationError as error:
        lines = str(error).split("\n")
        print(*(x for x in lines if not x.startswith(("  source:", "  repeat:"))), sep="\n")
        return 1
    except (*_REFUSALS, OSError, MemoryError, RuntimeError) as error:
        print(f"keyrail verify: {printable(str(error))}", file=sys.stderr)
        return 2
    if verification.kernels + verification.parts == 0:
        print(f"keyrail verify: {verification.device} ran nothing to check", file=sys.stderr)
        return 2
    print(
        f"{verification.device} agrees with the CPU "
        f"(kernel calls: {verification.kernels}, compiled parts: {verification.parts})"
    )
    return 0
