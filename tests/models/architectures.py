"""Architectures built small from their configs, and what it costs to run each on a mesh.

As a script, it checks them all against plain torch and rewrites the table in docs/running/architectures.md.
"""

import copy
import math
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import diffusion
import dtorch_core as dt
import dtorch_models as dm
from pipelined import named_mesh

WIDTH, MLP, HEADS, LAYERS, VOCABULARY = 64, 160, 4, 2, 96
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
ENCODER = SIZES | {"intermediate_size": MLP}
TEXT = ENCODER | TOKENS | {"max_position_embeddings": 32}
GQA = TEXT | {"num_key_value_heads": 2, "head_dim": WIDTH // HEADS}
EXPERTS = GQA | {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
IMAGE = ENCODER | {"image_size": 16, "patch_size": 8}
BOTH = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": MLP}
SEQ2SEQ = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in BOTH.items()}
SEQ2SEQ |= TOKENS | {"d_model": WIDTH, "decoder_start_token_id": 1}
T5 = TOKENS | {"d_model": WIDTH, "d_kv": 16, "d_ff": MLP, "num_layers": LAYERS, "num_heads": HEADS}
AUDIO = ENCODER | {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4), "vocab_size": 12}
AUDIO |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
LATENT |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}

CONFIGS = {
    "LlamaForCausalLM": GQA,
    "MistralForCausalLM": GQA | {"sliding_window": 4},
    "Qwen2ForCausalLM": GQA,
    "Qwen3ForCausalLM": GQA,
    "GemmaForCausalLM": GQA | {"num_key_value_heads": 1},
    "Gemma2ForCausalLM": GQA,
    "Gemma3ForCausalLM": GQA,
    "PhiForCausalLM": TEXT,
    "Phi3ForCausalLM": GQA,
    "GraniteForCausalLM": GQA,
    "CohereForCausalLM": GQA,
    "Olmo2ForCausalLM": GQA,
    "StableLmForCausalLM": GQA,
    "Starcoder2ForCausalLM": GQA,
    "Glm4ForCausalLM": GQA,
    "SmolLM3ForCausalLM": GQA,
    "MixtralForCausalLM": GQA | {"num_local_experts": 4},
    "Qwen2MoeForCausalLM": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": MLP},
    "Qwen3MoeForCausalLM": EXPERTS | {"num_experts": 4},
    "DeepseekV3ForCausalLM": EXPERTS | LATENT | {"num_key_value_heads": HEADS, "head_dim": 8},
    "GptOssForCausalLM": GQA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "GPT2LMHeadModel": SIZES | TOKENS | {"n_positions": 32},
    "GPTNeoXForCausalLM": TEXT,
    "GPTJForCausalLM": SIZES | TOKENS | {"rotary_dim": 8, "n_positions": 32},
    "GPTBigCodeForCausalLM": SIZES | TOKENS | {"n_positions": 32},
    "OPTForCausalLM": TEXT | {"ffn_dim": MLP, "word_embed_proj_dim": WIDTH},
    "BloomForCausalLM": SIZES | TOKENS,
    "FalconForCausalLM": SIZES | TOKENS | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "MptForCausalLM": SIZES | TOKENS | {"max_seq_len": 32},
    "BertForMaskedLM": TEXT,
    "RobertaForMaskedLM": TEXT,
    "DistilBertForMaskedLM": TEXT | {"hidden_dim": MLP},
    "AlbertForMaskedLM": TEXT | {"embedding_size": 16},
    "ModernBertForMaskedLM": TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    "T5ForConditionalGeneration": T5 | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
    "BartForConditionalGeneration": SEQ2SEQ | {"max_position_embeddings": 32},
    "WhisperForConditionalGeneration": SEQ2SEQ
    | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32},
    "Wav2Vec2ForCTC": AUDIO,
    "ViTForImageClassification": IMAGE,
    "Dinov2Model": SIZES | {"image_size": 16, "patch_size": 8},
    "CLIPModel": {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 16},
    "SD3Transformer2DModel": None,
    "FluxTransformer2DModel": None,
}
MESHES = ({"tp": 2}, {"dp": 2, "tp": 2, "pp": 2})
IDS = torch.tensor([[5, 9, 30, 7, 2], [4, 36, 7, 2, 0], [6, 6, 2, 0, 0]])
TABLE = Path(__file__).parents[2] / "docs" / "running" / "architectures.md"


def build(name, **options):
    """A seeded model in eval mode, and its inputs: a batch of 3, which no even `dp` divides."""
    torch.manual_seed(0)
    if name == "SD3Transformer2DModel":
        return diffusion.sd3_transformer(pos_embed_max_size=8), diffusion.sd3_inputs(3, 3)
    if name == "FluxTransformer2DModel":
        return diffusion.flux_transformer(num_single_layers=1), diffusion.flux_inputs(3, 3)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**copy.deepcopy(CONFIGS[name]) | options)).eval()
    for parameter in model.parameters():  # biases start at zero, which would hide one added twice
        parameter.data += 0.05 * torch.randn_like(parameter)
    inputs = {
        "input_ids": {"input_ids": IDS, "attention_mask": (IDS != 0).long()},
        "pixel_values": {"pixel_values": torch.randn(3, 3, 16, 16)},
        "input_features": {"input_features": torch.randn(3, 8, 20)},
        "input_values": {"input_values": torch.randn(3, 120)},
    }
    given = inputs[model.main_input_name] | (inputs["pixel_values"] if name == "CLIPModel" else {})
    return model, given | ({"decoder_input_ids": IDS[:, :3]} if model.config.is_encoder_decoder else {})


def fullest_share(parameters):
    held, total = Counter(), 0
    for parameter in parameters:
        total += parameter.numel()
        for device, shape in zip(parameter.device_mesh.devices, parameter.local_shapes, strict=True):
            held[device] += math.prod(shape)
    return max(held.values()) / total


def blocks_of(model):
    """The layers of the outermost lists that hold attention."""
    if isinstance(model, torch.nn.ModuleList):
        return [x for x in model if any("attention" in type(m).__name__.lower() for m in x.modules())]
    return [block for child in model.children() for block in blocks_of(child)]


@dataclass
class Cost:
    share: float
    block_share: float
    collectives: float
    implicit: int
    fallbacks: list


def check(name, sizes):
    """Raise unless the model matches plain torch on this mesh with its blocks' weights sharded."""
    plain, inputs = build(name)
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(**sizes))
    blocks, inside = blocks_of(model), []
    for block in blocks:
        block.register_forward_pre_hook(lambda *_: inside.append(-len(trace.collectives)))
        block.register_forward_hook(lambda *_: inside.append(len(trace.collectives)))
    with torch.no_grad():
        with dt.trace() as trace:
            output = model(**inputs)[0]
        torch.testing.assert_close(output.full_tensor(), plain(**inputs)[0], rtol=1e-4, atol=1e-4)
    matrices = list({id(p): p for block in blocks for p in block.parameters() if p.ndim > 1}.values())
    whole = sum(p.numel() for p in matrices if not any(x.is_shard() for x in p.placements))
    assert whole <= 0.1 * sum(p.numel() for p in matrices), dm.tensor_parallel_plan(model)
    return Cost(
        fullest_share(model.parameters()),
        fullest_share(matrices),
        2 * sum(inside) / len(inside),
        sum(collective.implicit for collective in trace.collectives),
        sorted({fallback.name for fallback in trace.fallbacks}),
    )


def row(name):
    two, eight = (check(name, sizes) for sizes in MESHES)
    fallbacks = ", ".join(f"`{op}`" for op in sorted({*two.fallbacks, *eight.fallbacks})) or "none"
    cells = [
        name,
        f"{two.share:.0%}",
        f"{eight.share:.0%}",
        f"{two.collectives:.3g}",
        f"{two.implicit}, {eight.implicit}",
        fallbacks,
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    rows = []
    for name in sys.argv[1:] or CONFIGS:
        rows.append(row(name))
        print(rows[-1], flush=True)
    if not sys.argv[1:]:
        head, rule, _ = TABLE.read_text().partition("|---|---|---|---|---|---|\n")
        TABLE.write_text(head + rule + "\n".join(rows) + "\n")


if __name__ == "__main__":
    main()
