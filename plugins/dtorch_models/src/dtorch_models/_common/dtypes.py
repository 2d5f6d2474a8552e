"""The names that people type for the dtypes of weights. It needs no torch."""

from __future__ import annotations

DTYPE_NAMES = {
    "float32": ("fp32", "f32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "auto": (),
}


def dtype_name(text: str) -> str | None:
    """torch's name for a dtype that weights commonly have, or "auto". None for any other text."""
    word = text.strip().lower().removeprefix("torch.")
    return next((name for name, others in DTYPE_NAMES.items() if word in (name, *others)), None)
