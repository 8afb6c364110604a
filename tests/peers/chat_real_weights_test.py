"""The chat example against Transformers on the real weights, which it downloads (270 MB).

tools/bazel run //tests/peers:chat_real_weights_test -- -s
"""

import pytest
import torch
from examples.language.chat_format import ChatFormat, Message
from examples.language.conversation import Conversation
from examples.language.files import CHAT_NAME, download
from examples.language.llama import Llama
from examples.language.sampling import Sampler
from examples.language.tokenizer import Tokenizer
from transformers import AutoTokenizer, LlamaForCausalLM

import keyrail as kr

MESSAGES = [
    Message("user", "\nWho built the first railway? 🚆 "),
    Message("assistant", "George Stephenson, in 1825."),
    Message("user", "Tell me more about him."),
]


@pytest.fixture(scope="module")
def folder():
    return download(CHAT_NAME)


@pytest.fixture(scope="module")
def chat_format(folder):
    return ChatFormat(folder, Tokenizer(folder))


@pytest.fixture(scope="module")
def expected(folder, chat_format):
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([chat_format.encode(MESSAGES)])).logits[0]


def test_the_chat_format(folder, chat_format):
    messages = [{"role": role, "content": text} for role, text in MESSAGES]
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert chat_format.encode(MESSAGES) == theirs


@pytest.mark.parametrize(
    ("bits", "cache_dtype", "tolerance"),
    [(32, kr.float32, 1e-3), (16, kr.float32, 1e-3), (16, kr.float16, 0.1)],
)
def test_logits(folder, chat_format, expected, bits, cache_dtype, tolerance):
    model, tokens = Llama.load(folder, bits, cache_dtype=cache_dtype), chat_format.encode(MESSAGES)
    cache = model.new_cache()
    logits = [model.read(tokens[:-7], cache), *(model.read([t], cache) for t in tokens[-7:])]
    error = (torch.from_dlpack(kr.stack(logits)) - expected[-8:]).abs().max().item()
    print(f"{bits} bits, a {cache_dtype} cache: the logits differ by at most {error:.1e}")
    assert error < tolerance


@pytest.mark.parametrize(("bits", "device"), [(8, "cpu"), (4, "cpu"), (4, "mtia")])
def test_a_quantized_model_answers(folder, chat_format, bits, device):
    with kr.no_fallback():
        chat = Conversation(Llama.load(folder, bits, device), chat_format, Sampler(temperature=0))
        assert "Paris" in "".join(chat.reply("What is the capital of France?", 10))
