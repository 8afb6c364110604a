"""The GPT-2 example's files and command, on a tiny model with random weights."""

import numpy as np
import pytest
import tiny_gpt2 as tiny
from examples.language.files import BadModelError
from examples.language.gpt2 import GPT2
from examples.language.tokenizer import Tokenizer
from model_folders import change_json, run_command, write_folder, write_weights

WEIGHTS = tiny.random_weights()
SETTINGS = {
    "n_layer": tiny.LAYERS,
    "n_head": tiny.HEADS,
    "n_embd": tiny.WIDTH,
    "n_positions": tiny.POSITIONS,
    "vocab_size": tiny.VOCABULARY,
}


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path, SETTINGS, WEIGHTS, ["<|endoftext|>"])
    return tmp_path


def test_half_precision_weights_with_the_prefix_of_transformers(folder):
    halves = {name: array.astype(np.float16) for name, array in WEIGHTS.items()}
    write_weights(folder, {f"transformer.{name}": array for name, array in halves.items()})
    tokens = list(GPT2.load(folder).generate([5, 200], 8))
    assert tokens == tiny.reference_generate(halves, [5, 200], 8)


def test_a_character_is_streamed_once_its_last_byte_has_come(folder):
    tokenizer = Tokenizer(folder)
    tokens = iter(tokenizer.encode("é🚆!"))
    stream = tokenizer.decode(tokens)
    assert [next(stream), next(stream)] == ["é", "🚆"]
    assert list(tokens) == tokenizer.encode("!")
    cut = tokenizer.encode("a🚆")[:3]
    assert list(tokenizer.decode(cut)) == ["a", "\N{REPLACEMENT CHARACTER}"]


def test_an_argument_that_is_not_utf8(folder):
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("a\udcff") == tokenizer.encode("a\N{REPLACEMENT CHARACTER}")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("contents", [None, b"\xff" * 100, b"[1]", b"{}"])
def test_a_missing_or_garbled_file_is_named(folder, name, contents):
    (folder / name).unlink()
    if contents:
        (folder / name).write_bytes(contents)
    with pytest.raises(BadModelError, match=name):
        Tokenizer(folder), GPT2.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 3}, "has no 'h.2.ln_1.weight'"),
        ({"n_layer": 1}, "has h.1.ln_1.weight, so more layers"),
        ({"n_head": 0}, "n_head is 0"),
        ({"n_head": 5}, "not a multiple of n_head"),
        ({"activation_function": "relu"}, "activation_function is 'relu'"),
    ],
)
def test_a_config_that_does_not_fit(folder, change, message):
    change_json(folder / "config.json", change)
    with pytest.raises(BadModelError, match=message):
        GPT2.load(folder)


@pytest.mark.parametrize("options", [[], ["--device", "mtia"]])
def test_the_command_prints_the_prompt_and_its_continuation(folder, options):
    tokenizer = Tokenizer(folder)
    tokens = tiny.reference_generate(WEIGHTS, tokenizer.encode("hello é"), 12)
    assert tokenizer.control_tokens["<|endoftext|>"] not in tokens
    result = run_command("gpt2", "hello é", "--model", folder, "--tokens", "12", *options)
    assert result == (0, f"hello é{''.join(tokenizer.decode(tokens))}\n", "")


@pytest.mark.parametrize(
    ("prompt", "model", "message"),
    [
        ("", ".", "the prompt is empty"),
        ("x" * 41, ".", "the prompt has 41 tokens, and the model reads at most 40"),
        ("x", "absent", "there is no folder"),
        ("x", "empty", "tokenizer.json: No such file"),
    ],
)
def test_the_command_explains_bad_input(folder, prompt, model, message):
    (folder / "empty").mkdir()
    status, _, errors = run_command("gpt2", prompt, "--model", folder / model)
    assert status != 0
    assert message in errors


@pytest.mark.parametrize("device", ["nonesuch", "mtia:9", "Not one"])
def test_the_command_explains_a_bad_device(device):
    status, _, errors = run_command("gpt2", "x", "--device", device)
    assert status == 2
    assert "error: --device: " in errors
    assert device in errors
