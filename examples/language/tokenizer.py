"""Text to tokens and back, by the tokenizers package."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import tokenizers

from .files import reading


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        with reading(folder / "tokenizer.json") as file:
            self._inner = tokenizers.Tokenizer.from_buffer(file.read())
        self._inner.no_padding()
        self._inner.no_truncation()
        self._inner.encode_special_tokens = True  # That is, encode their names as plain text.
        added = self._inner.get_added_tokens_decoder()
        self.control_tokens = {word.content: token for token, word in added.items() if word.special}

    def encode(self, text: str) -> list[int]:
        """Never gives a control token, even for text that spells one."""
        valid = text.encode(errors="surrogateescape").decode(errors="replace")
        tokens: list[int] = self._inner.encode(valid, add_special_tokens=False).ids
        return tokens

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as the tokens arrive. A character that spans tokens comes with its last one."""
        stream = tokenizers.decoders.DecodeStream()
        waiting = []
        for token in tokens:
            waiting.append(token)
            if text := stream.step(self._inner, token):
                waiting.clear()
                yield text
        if rest := self._inner.decode(waiting):
            yield rest
