"""Answers a prompt with a Llama chat model, or holds a conversation if there is no prompt."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from language import command
from language.cache import ContextFullError
from language.chat_format import ChatFormat
from language.conversation import Conversation
from language.files import CHAT_NAME
from language.llama import Llama
from language.sampling import Sampler
from language.tokenizer import Tokenizer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="chat", description=__doc__)
    parser.add_argument("prompt", nargs="?")
    parser.add_argument(
        "--bits", type=int, choices=[32, 16, 8, 4], default=16, help="of a weight (default: 16)"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.3, help="0 takes the likeliest token (default: 0.3)"
    )
    parser.add_argument(
        "--top-k", type=int, default=40, help="how many tokens to draw among (default: 40)"
    )
    parser.add_argument("--seed", type=int, help="to get the same answers again")
    arguments = command.parse_arguments(parser, CHAT_NAME, tokens=512)
    if not arguments.temperature >= 0:
        parser.error(f"--temperature is {arguments.temperature}, and has to be at least 0")
    if arguments.top_k < 1:
        parser.error(f"--top-k is {arguments.top_k}, and has to be at least 1")
    if not arguments.prompt and sys.stdin is None:
        parser.error("there is no prompt, and the standard input is closed")
    return arguments


def typed_messages(prompt: str = "") -> Iterator[str]:
    """A line at a time, until Ctrl-D."""
    while True:
        try:
            line = input(prompt)
        except EOFError:
            return
        if line.strip():
            yield line


def converse_at_terminal(conversation: Conversation, most_tokens: int) -> None:
    """Ctrl-C stops an answer. Neither that nor a message that is too long ends the conversation."""
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` the arrow keys, and lines of any length.

    for message in typed_messages("> "):
        try:
            command.stream(conversation.reply(message, most_tokens))
        except KeyboardInterrupt:
            continue
        except ContextFullError as error:
            print(f"chat: {error}", file=sys.stderr)
    print()


def main() -> None:
    arguments = parse_arguments()
    with command.without_tracebacks("chat"):
        folder = arguments.model or command.fetch(CHAT_NAME)
        chat_format = ChatFormat(folder, Tokenizer(folder))
        model = Llama.load(folder, arguments.bits, arguments.device)
        sampler = Sampler(arguments.temperature, arguments.top_k, arguments.seed)
        conversation = Conversation(model, chat_format, sampler)
        if not arguments.prompt and sys.stdin.isatty():
            converse_at_terminal(conversation, arguments.tokens)
            return
        for message in [arguments.prompt] if arguments.prompt else typed_messages():
            command.stream(conversation.reply(message, arguments.tokens))


if __name__ == "__main__":
    main()
