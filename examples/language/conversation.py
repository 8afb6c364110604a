"""A conversation with a chat model, which reads each of its tokens only once."""

from collections.abc import Iterator

from .chat_format import ChatFormat, Message
from .llama import Llama
from .sampling import Sampler


class Conversation:
    def __init__(self, model: Llama, chat_format: ChatFormat, sample: Sampler) -> None:
        self.model = model
        self.format = chat_format
        self.sample = sample
        self.cache = model.new_cache()
        self.messages: list[Message] = []

    def reply(self, text: str, most_tokens: int) -> Iterator[str]:
        """The answer, as it comes. A message that the context has no room for changes nothing."""
        asked = [*self.messages, Message("user", text)]
        prompt = self.format.encode(asked)
        self.cache.reserve(len(prompt))
        answer = ""
        try:
            for piece in self.format.tokenizer.decode(self._generate(prompt, most_tokens)):
                answer += piece
                yield piece
        finally:
            self.messages = [*asked, Message("assistant", answer)]

    def _generate(self, prompt: list[int], most_tokens: int) -> Iterator[int]:
        # A reply's text may split into other tokens than those that the model chose.
        known = 0
        for old, new in zip(self.cache.tokens, prompt[:-1], strict=False):
            if old != new:
                break
            known += 1
        del self.cache.tokens[known:]

        unread = prompt[known:]
        for _ in range(most_tokens):
            token = self.sample(self.model.read(unread, self.cache))
            if token in self.format.tokenizer.control_tokens.values():
                return
            yield token
            unread = [token]
