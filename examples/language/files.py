"""Fetches and reads the files of a Hugging Face model folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

GPT2_NAME = "openai-community/gpt2"
CHAT_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class BadModelError(Exception):
    """One of the model's files is missing or damaged."""


def download(name: str) -> Path:
    """The model's folder in Hugging Face's cache, fetched with a progress bar on first use."""
    from huggingface_hub import hf_hub_download  # Slow to import, and a local folder needs none.

    for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]:
        path = hf_hub_download(name, file)
    return Path(path).parent


@contextmanager
def reading(path: Path) -> Iterator[BufferedReader]:
    """Opens a file, and blames it for whatever goes wrong while its contents are taken apart."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise BadModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except KeyError as error:
        raise BadModelError(f"cannot use {path}: it has no {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        reason = str(error).removeprefix(f"{path}: ")
        raise BadModelError(f"cannot use {path}: {reason}") from error


def check_settings(
    settings: Mapping[str, Any], fixed: Mapping[str, object], sizes: Sequence[str]
) -> None:
    """Refuses a config.json that changes what the network cannot, or that has a bad size."""
    for name, value in fixed.items():
        if settings.get(name, value) != value:
            raise ValueError(f"{name} is {settings[name]!r}, and only {value!r} works here")
    for name in sizes:
        if not isinstance(settings[name], int) or settings[name] < 1:
            raise ValueError(f"{name} is {settings[name]!r}, not a positive integer")
