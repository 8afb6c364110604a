"""llama.cpp through the C functions of llama-cpp-python, and the GGUF files that it reads."""

import ctypes
import json
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

FILE_TYPES = {32: "F32", 16: "BF16", 8: "Q8_0", 4: "Q4_0"}
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(SILENCE, None)
llama_cpp.llama_backend_init()


def description() -> str:
    features = llama_cpp.llama_print_system_info().decode().replace(" = 1 |", "").strip()
    return f"llama-cpp-python {llama_cpp.__version__} ({features})"


def write_float32(model: Path, path: Path) -> None:
    import gguf
    from safetensors.torch import load_file

    config = json.loads((model / "config.json").read_text())
    size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(size)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # It is given tokens, and never text.
    names = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
    for i in range(config["num_hidden_layers"]):
        names |= {f"model.layers.{i}.{old}": f"blk.{i}.{new}" for old, new in LAYER_NAMES.items()}
    for name, tensor in load_file(model / "model.safetensors").items():
        array = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # Its rotary pairs are neighbours.
            halves = array.reshape(-1, 2, size // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(model: Path, bits: int, folder: Path) -> Path:
    """Made on first use. All but float32 come from llama.cpp's quantizer, with its defaults."""
    path = folder / f"{FILE_TYPES[bits]}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    if bits == 32:
        write_float32(model, unfinished)
    else:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{FILE_TYPES[bits]}")
        source = bytes(gguf_file(model, 32, folder))
        if llama_cpp.llama_model_quantize(source, bytes(unfinished), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not make {path}")
    return unfinished.rename(path)


def embedding_type(path: Path) -> str:
    import gguf

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    return tensors["token_embd.weight"].tensor_type.name


class Model:
    def __init__(self, path: Path, mapped: bool = True) -> None:
        options = llama_cpp.llama_model_default_params()
        if not mapped:
            options.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self.handle = llama_cpp.llama_model_load_from_file(bytes(path), options)
        if not self.handle:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.nbytes = llama_cpp.llama_model_size(self.handle)
        vocabulary = llama_cpp.llama_model_get_vocab(self.handle)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(vocabulary)

    def __del__(self, free=llama_cpp.llama_model_free) -> None:
        free(self.handle)


class Context:
    """A float16 cache of that many positions."""

    def __init__(self, model: Model, positions: int, threads: int, flash: bool) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = positions
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self.model = model
        self.handle = llama_cpp.llama_init_from_model(model.handle, options)

    def __del__(self, free=llama_cpp.llama_free) -> None:
        free(self.handle)

    def rewind(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.handle), 0, length, -1)

    def read(self, tokens: Sequence[int], every_row: bool = False) -> None:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(array, len(tokens))
        if every_row:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if status := llama_cpp.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self.handle)

    def all_logits(self, tokens: Sequence[int]) -> np.ndarray:
        self.rewind(0)
        self.read(tokens, every_row=True)
        shape = (len(tokens), self.model.vocabulary)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.handle), shape)
