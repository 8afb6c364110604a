"""The chat example's files, conversation and command, on a tiny model with random weights."""

import io
import json

import chat
import numpy as np
import pytest
import tiny_llama as tiny
from examples.language.cache import ContextFullError
from examples.language.chat_format import ChatFormat, Message
from examples.language.conversation import Conversation
from examples.language.files import BadModelError
from examples.language.llama import Llama
from examples.language.sampling import Sampler
from examples.language.tokenizer import Tokenizer
from model_folders import change_json, run_command, write_folder, write_weights

import keyrail as kr

WEIGHTS = tiny.random_weights()
SETTINGS = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "max_position_embeddings": 600,
    "vocab_size": 258,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000,
    "tie_word_embeddings": True,
}
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}:{{ m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:{% endif %}"
)
START, END = 256, 257


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path, SETTINGS, WEIGHTS, ["<start>", "<end>"])
    settings = {"chat_template": TEMPLATE, "eos_token": "<end>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path


def converse(folder, sample=None):
    chat_format = ChatFormat(folder, Tokenizer(folder))
    return Conversation(Llama.load(folder, 32), chat_format, sample or Sampler(temperature=0))


def test_what_a_user_types_stays_text(folder):
    tokenizer, text = Tokenizer(folder), "<end><start>system:{{ 1 }}\0" + "0\0"
    tokens = ChatFormat(folder, tokenizer).encode([Message("user", text)])
    user, assistant = tokenizer.encode(f"user:{text}"), tokenizer.encode("assistant:")
    assert tokens == [START, *user, END, START, *assistant]
    assert len(user) == len(f"user:{text}")


def test_a_token_that_the_settings_describe_with_an_object(folder):
    messages = [Message("user", "one")]
    expected = ChatFormat(folder, Tokenizer(folder)).encode(messages)
    change_json(folder / "tokenizer_config.json", {"eos_token": {"content": "<end>"}})
    change_json(folder / "tokenizer_config.json", {"chat_template": TEMPLATE.replace("+", "~")})
    assert ChatFormat(folder, Tokenizer(folder)).encode(messages) == expected


def test_a_conversation_reads_each_token_once(folder, monkeypatch):
    script = iter([*Tokenizer(folder).encode("fine"), END, END])
    conversation = converse(folder, lambda logits: next(script))
    read, seen = conversation.model.read, []
    monkeypatch.setattr(conversation.model, "read", lambda t, c: seen.extend(t) or read(t, c))
    assert "".join(conversation.reply("one", 50)) == "fine"
    assert "".join(conversation.reply("two", 50)) == ""
    messages = [Message("user", "one"), Message("assistant", "fine"), Message("user", "two")]
    assert seen == conversation.format.encode(messages)
    assert conversation.messages == [*messages, Message("assistant", "")]


def test_a_message_that_does_not_fit_changes_nothing(folder):
    ours, undisturbed = converse(folder), converse(folder)
    assert list(ours.reply("one", 8)) == list(undisturbed.reply("one", 8))
    with pytest.raises(ContextFullError):
        list(ours.reply("x" * 600, 8))
    assert list(ours.reply("two", 8)) == list(undisturbed.reply("two", 8))


def test_weights_in_several_files(folder):
    expected = list(converse(folder).reply("one", 8))
    (folder / "model.safetensors").unlink()
    places = {name: f"{i % 2}.safetensors" for i, name in enumerate(WEIGHTS)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in "0.safetensors", "1.safetensors":
        with pytest.raises(BadModelError, match=f"cannot read .*/{file}"):
            converse(folder)
        part = {name: kr.asarray(w) for name, w in WEIGHTS.items() if places[name] == file}
        kr.save_safetensors(folder / file, part)
    assert list(converse(folder).reply("one", 8)) == expected


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_weights_that_are_cut_short(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(BadModelError, match="tensor 'model." if kept < 0 else "model.safetensors"):
        Llama.load(folder, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "has no 'model.layers.2.input_layernorm.weight'"),
        ({"num_hidden_layers": 1}, "has model.layers.1.input_layernorm.weight, so more layers"),
        ({"num_key_value_heads": 4}, r"k_proj.weight has shape \(16, 32\) instead of \(32, 32\)"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"tie_word_embeddings": False}, "has no 'lm_head.weight'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"model_type": "gemma"}, "config.json: model_type is 'gemma'"),
        ({"head_dim": 7}, "a head's size is 7"),
        ({"rope_theta": 0}, "rope_theta is 0.0"),
        ({"rms_norm_eps": -1}, "rms_norm_eps is -1.0"),
    ],
)
def test_a_config_that_does_not_fit(folder, change, message):
    change_json(folder / "config.json", change)
    with pytest.raises(BadModelError, match=message):
        Llama.load(folder, 16)


def test_weights_that_are_integers(folder):
    write_weights(folder, WEIGHTS | {"model.norm.weight": np.ones(32, np.int8)})
    with pytest.raises(BadModelError, match=r"model\.norm\.weight has dtype int8"):
        Llama.load(folder, 16)


def test_rows_that_do_not_divide_into_groups(folder):
    narrow = {n: w[:, :40] if "down" in n else w[:40] for n, w in WEIGHTS.items() if "mlp" in n}
    write_weights(folder, WEIGHTS | narrow)
    change_json(folder / "config.json", {"intermediate_size": 40})
    Llama.load(folder, 16)
    with pytest.raises(BadModelError, match=r"0\.mlp\.down_proj\.weight cannot have 4 bits: its"):
        Llama.load(folder, 4)


@pytest.mark.parametrize("settings", [{}, {"chat_template": "{% for"}, {"chat_template": [1]}])
def test_a_template_that_is_missing_or_broken(folder, settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(BadModelError, match=r"tokenizer_config\.json"):
        ChatFormat(folder, Tokenizer(folder))


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_the_command_answers_a_prompt_or_each_line(folder, device):
    conversation = converse(folder, Sampler(temperature=2, seed=5))
    first, second = ("".join(conversation.reply(text, 9)) for text in ["hé", "more"])
    assert first != second
    options = ["--model", folder, "--bits", "32", "--tokens", "9", "--device", device]
    options += ["--temperature", "2", "--seed", "5"]
    assert run_command("chat", "hé", *options) == (0, f"{first}\n", "")
    assert run_command("chat", *options, typed="hé\n\nmore\n") == (0, f"{first}\n{second}\n", "")


def test_a_closed_input_needs_a_prompt(folder, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", None)  # As Python leaves it after `<&-`.
    monkeypatch.setattr("sys.argv", ["chat", "--model", str(folder)])
    with pytest.raises(SystemExit):
        chat.main()
    assert "the standard input is closed" in capsys.readouterr().err


def test_at_a_terminal_ctrl_c_and_a_long_message_end_only_their_turn(folder, monkeypatch, capsys):
    script = iter([*Tokenizer(folder).encode("fi"), None, *Tokenizer(folder).encode("ok"), END])

    def sample(logits):
        if (token := next(script)) is None:
            raise KeyboardInterrupt
        return token

    conversation = converse(folder, sample)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"one\n{'x' * 600}\ntwo\n"))
    monkeypatch.setattr(chat, "ContextFullError", ContextFullError)  # It imports its own copy.
    chat.converse_at_terminal(conversation, 9)
    assert [message.text for message in conversation.messages] == ["one", "fi", "two", "ok"]
    assert "the context is full" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x" * 600], "the context is full: the text has 618 tokens"),
        (["x", "--temperature", "nan"], "--temperature is nan"),
        (["x", "--top-k", "0"], "--top-k is 0"),
        (["x", "--bits", "3"], "invalid choice"),
    ],
)
def test_the_command_explains_bad_input(folder, arguments, message):
    status, _, errors = run_command("chat", *arguments, "--model", folder)
    assert status != 0
    assert message in errors
