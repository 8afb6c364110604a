"""What the commands of both language models do alike."""

import argparse
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import keyrail as kr

from .files import BadModelError, download


def parse_arguments(parser: argparse.ArgumentParser, model: str, tokens: int) -> argparse.Namespace:
    """Adds --tokens, --device and --model. `model` and `tokens` are the defaults."""
    parser.add_argument(
        "--tokens", type=int, default=tokens, help=f"the most to write (default: {tokens})"
    )
    parser.add_argument("--device", help="such as mtia (default: Keyrail's default device)")
    parser.add_argument(
        "--model",
        type=Path,
        metavar="FOLDER",
        help=f"a model in Hugging Face's format (default: download {model})",
    )
    arguments = parser.parse_args()
    if arguments.prompt == "":
        parser.error("the prompt is empty")
    if arguments.tokens < 1:
        parser.error(f"--tokens is {arguments.tokens}, and has to be at least 1")
    if arguments.model and not arguments.model.is_dir():
        parser.error(f"there is no folder {arguments.model}")
    try:
        kr.synchronize(arguments.device)  # Better to learn that it is missing before a download.
    except (kr.DeviceError, ValueError) as error:
        parser.error(str(error).replace("synchronize", "--device", 1))
    return arguments


def fetch(model: str) -> Path:
    try:
        return download(model)
    except Exception as error:  # The hub's client raises its own classes and its HTTP library's.
        raise BadModelError(
            f"cannot download {model}: {error}\nName a local copy with --model."
        ) from error


@contextmanager
def without_tracebacks(program: str) -> Iterator[None]:
    """For bad input, for Ctrl-C, and for a reader such as `head` that has had enough."""
    try:
        yield
    except KeyboardInterrupt:
        end_by(signal.SIGINT)
    except BrokenPipeError:
        end_by(signal.SIGPIPE)
    except (BadModelError, IndexError, MemoryError, OSError, ValueError) as error:
        sys.exit(f"{program}: {error}")


def end_by(number: signal.Signals) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def stream(pieces: Iterable[str]) -> None:
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
