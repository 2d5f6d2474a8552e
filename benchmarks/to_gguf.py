"""Write a Llama checkpoint as a GGUF file for llama.cpp, without a tokenizer."""

import ctypes
import logging
import os
from pathlib import Path

import gguf
import torch
import transformers

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dtorch-benchmarks")
TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}


def interleave_halves(weight: torch.Tensor, head_size: int) -> torch.Tensor:
    """transformers rotates channel i of a head with i + head_size / 2, and llama.cpp with its neighbour."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(weight.shape)


def write(model: transformers.LlamaForCausalLM, kind: str, path: Path) -> None:
    config, (matrix_type, file_type) = model.config, TYPES[kind]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(file_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A tied output head is not listed, and llama.cpp then uses the embedding.
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_halves(weight, config.head_dim)
        stored = matrix_type if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, kind: str, path: Path) -> None:
    """As llama.cpp's own tool does, which keeps a tied vocabulary in more bits."""
    import llama_cpp as api

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {kind}")


def converted(name: str, kind: str) -> Path:
    """The file of a hub model with matrices of this kind. It is written once."""
    path = FOLDER / f"{name.replace('/', '--')}-{kind}.gguf"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        if kind in TYPES:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            write(model, kind, unfinished)
        else:
            quantize(converted(name, "bfloat16"), kind, unfinished)
        unfinished.replace(path)
    return path
