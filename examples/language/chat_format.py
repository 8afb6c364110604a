"""Turns the messages of a conversation into tokens, by the model's own template."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2.sandbox

from .files import BadModelError, reading
from .tokenizer import Tokenizer

# Stands for a message's text while the template runs.
PLACEHOLDER = re.compile(r"\0(\d+)\0")


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant"
    text: str


def spelling(token: str | dict[str, str] | None) -> str:
    """Older files describe a token with an object."""
    return token["content"] if isinstance(token, dict) else token or ""


class ChatFormat:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.path = folder / "tokenizer_config.json"
        with reading(self.path) as file:
            settings = json.load(file)
            self.names = {name: spelling(settings.get(name)) for name in ("bos_token", "eos_token")}
            if (folder / "chat_template.jinja").exists():  # Where Transformers 5 saves it.
                self.path = folder / "chat_template.jinja"
                self.source = self.path.read_text(encoding="utf-8")
            else:
                self.source = settings["chat_template"]
        # A template is a program from the model's publisher, so it runs in a sandbox.
        self.sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True
        )
        longest_first = sorted(tokenizer.control_tokens, key=len, reverse=True)
        self.control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.encode([Message("user", "")])  # A broken template fails before the weights are read.

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Up to the start of the next reply. Only the template can put in a control token."""
        outline = [{"role": m.role, "content": f"\0{i}\0"} for i, m in enumerate(messages)]
        try:
            template = self.sandbox.from_string(self.source)
            frame = template.render(messages=outline, add_generation_prompt=True, **self.names)
        except (jinja2.TemplateError, TypeError) as error:
            raise BadModelError(f"cannot use the chat template of {self.path}: {error}") from error
        tokens = []
        for piece in self.control.split(frame):
            if piece in self.tokenizer.control_tokens:
                tokens.append(self.tokenizer.control_tokens[piece])
            else:
                text = PLACEHOLDER.sub(lambda found: messages[int(found[1])].text, piece)
                tokens += self.tokenizer.encode(text)
        return tokens
