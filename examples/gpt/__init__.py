"""GPT-2 in Keyrail: the network, its tokenizer and a reader for their files."""

from .files import BadModelError, download
from .model import GPT2
from .tokenizer import Tokenizer

__all__ = ["GPT2", "BadModelError", "Tokenizer", "download"]
