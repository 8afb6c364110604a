"""GPT-2's tokenizer: byte-pair encoding of UTF-8."""

import codecs
import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import regex

from .files import reading

END_OF_TEXT = "<|endoftext|>"

# Pairs merge only inside one of these pieces. The pattern is part of the model.
PIECE = regex.compile(r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")

# The files spell each byte as a character: itself if that is visible, or else one from 256 up.
VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
INVISIBLE = [byte for byte in range(256) if byte not in VISIBLE]
BYTE_OF = {chr(b): b for b in VISIBLE} | {chr(256 + i): b for i, b in enumerate(INVISIBLE)}
CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        """Reads vocab.json and merges.txt, or the tokenizer.json that newer folders have."""
        if (folder / "tokenizer.json").exists():
            with reading(folder / "tokenizer.json") as file:
                model = json.load(file)["model"]
                self._set_vocabulary(model["vocab"])
                self._set_merges(m.split() if isinstance(m, str) else m for m in model["merges"])
        else:
            with reading(folder / "vocab.json") as file:
                self._set_vocabulary(json.load(file))
            with reading(folder / "merges.txt") as file:
                lines = file.read().decode().splitlines()
                self._set_merges(x.split() for x in lines if x and not x.startswith("#version"))

    def _set_vocabulary(self, ids: dict[str, int]) -> None:
        self.ids = ids
        self.words = {token: word for word, token in ids.items()}
        self.end_of_text = ids[END_OF_TEXT]
        if missing := BYTE_OF.keys() - ids.keys():
            raise ValueError(f"{len(missing)} of the 256 bytes have no token")

    def _set_merges(self, merges: Iterable[list[str]]) -> None:
        self.ranks = {(left, right): rank for rank, (left, right) in enumerate(merges)}
        for left, right in self.ranks:
            if left + right not in self.ids:
                raise ValueError(f"{left!r} and {right!r} merge into a word that has no token")

    def encode(self, text: str) -> list[int]:
        tokens = []
        for document in text.split(END_OF_TEXT):
            for piece in PIECE.findall(document):
                tokens += [self.ids[word] for word in self._merge(piece)]
            tokens.append(self.end_of_text)
        return tokens[:-1]

    def _merge(self, piece: str) -> list[str]:
        """Starts from single bytes and joins neighbours, the earliest learnt pair first."""
        words = [CHARACTER_OF[byte] for byte in piece.encode(errors="surrogateescape")]
        while known := [
            (self.ranks[p], i) for i, p in enumerate(pairwise(words)) if p in self.ranks
        ]:
            _, i = min(known)
            words[i : i + 2] = [words[i] + words[i + 1]]
        return words

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as the tokens arrive. A character that spans tokens comes with its last one."""
        chunks = (bytes(BYTE_OF[c] for c in self.words.get(token, "")) for token in tokens)
        return codecs.iterdecode(chunks, "utf-8", errors="replace")
