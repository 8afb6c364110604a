"""Writes the files of tiny models, and runs the examples' commands on them."""

import json
import subprocess
import sys

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import keyrail as kr


def write_folder(folder, settings, weights, control_tokens):
    """Its tokenizer has a token for each byte, and then the control tokens."""
    (folder / "config.json").write_text(json.dumps(settings))
    write_weights(folder, weights)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(control_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_weights(folder, weights):
    tensors = {name: kr.asarray(array) for name, array in weights.items()}
    kr.save_safetensors(folder / "model.safetensors", tensors)


def change_json(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


def run_command(name, *arguments, typed=""):
    program = [sys.executable, "-c", f"import {name}; {name}.main()", *arguments]
    result = subprocess.run(program, input=typed.encode(), capture_output=True)
    assert b"Traceback" not in result.stderr
    return result.returncode, result.stdout.decode(), result.stderr.decode()
