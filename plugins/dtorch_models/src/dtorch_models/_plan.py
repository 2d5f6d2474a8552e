"""Choosing a style for each layer. A poor choice costs communication, never a wrong result."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from dtorch_models._styles import Style

# transformers' names for styles. A layer with any other stays replicated.
_NAMED = {
    "colwise": Style("column"),
    "colwise_gather_output": Style("column", gather=True),
    "colwise_rep": Style("column", gather=True),
    "rowwise": Style("row"),
    "rowwise_split_input": Style("row"),
    "rowwise_rep": Style("row"),
}

# Plans for the architectures whose configs carry none.
_PLANS = {
    "gpt2": {
        "h.*.attn.c_attn": Style("column", groups=3),
        "h.*.attn.c_proj": Style("row"),
        "h.*.mlp.c_fc": Style("column"),
        "h.*.mlp.c_proj": Style("row"),
    },
}


def _is_linear(module: nn.Module | None) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _patterns(config: Any) -> dict[str, Style]:
    carried = getattr(config, "base_model_tp_plan", None) or {}
    named = {pattern: _NAMED[style] for pattern, style in carried.items() if style in _NAMED}
    return named or _PLANS.get(config.model_type, {})


def _layer_styles(model: nn.Module, config: Any) -> dict[nn.Module, Style]:
    patterns = {
        re.compile(r"(?:.*\.)?" + re.escape(pattern).replace(r"\*", r"[^.]+")): style
        for pattern, style in _patterns(config).items()
    }
    kv_heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", None)
    styles = {}
    for name, module in model.named_modules():
        style = next((style for pattern, style in patterns.items() if pattern.fullmatch(name)), None)
        if style is not None and _is_linear(module):
            # Cut at whole KV groups, so that each query head lies with the keys that it reads.
            attends = hasattr(model.get_submodule(name.rpartition(".")[0]), "head_dim")
            styles[module] = Style(style.kind, kv_heads if attends else None, style.groups, style.gather)
    return styles


def tensor_parallel_plan(model: Any) -> dict[nn.Module, Style]:
    """The style of each layer that is split. Empty if the architecture is not known."""
    config = getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        return {}
    styles = _layer_styles(model, model.config.get_text_config())
    if styles:
        if isinstance(embedding := model.get_input_embeddings(), nn.Embedding):
            styles[embedding] = Style("vocabulary")
        if _is_linear(head := model.get_output_embeddings()):
            styles[head] = Style("column", gather=True)
    return styles
