"""Continues a prompt with GPT-2, and prints the text as it comes."""

import argparse
from itertools import chain, takewhile

from language import command
from language.files import GPT2_NAME
from language.gpt2 import GPT2
from language.tokenizer import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpt2", description=__doc__)
    parser.add_argument("prompt")
    arguments = command.parse_arguments(parser, GPT2_NAME, tokens=64)
    with command.without_tracebacks("gpt2"):
        folder = arguments.model or command.fetch(GPT2_NAME)
        tokenizer = Tokenizer(folder)
        model = GPT2.load(folder, arguments.device)
        tokens = model.generate(tokenizer.encode(arguments.prompt), arguments.tokens)
        words = takewhile(lambda token: token not in tokenizer.control_tokens.values(), tokens)
        command.stream(chain([arguments.prompt], tokenizer.decode(words)))


if __name__ == "__main__":
    main()
