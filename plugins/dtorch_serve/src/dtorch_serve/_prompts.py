"""From a conversation to tokens."""

from __future__ import annotations

import re
import secrets
from typing import Any

import dtorch_core as dt


def chat_prompt(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    """Apply the chat template. A special token in a message stays text, so it cannot start another turn."""
    if not tokenizer.chat_template:
        raise dt.InputError("the model has no chat template: use /v1/completions")
    special = {x.content for x in tokenizer.added_tokens_decoder.values() if x.special and x.content[1:]}
    # Each is cut after its first character, and the parts are tokenized apart.
    starts = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in special) or "(?!)"
    cut = secrets.token_hex(16)
    marked = [x | {"content": re.sub(starts, rf"\g<0>{cut}", x["content"])} for x in messages]
    try:
        text = tokenizer.apply_chat_template(marked, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template raises what it likes, as for roles that do not alternate
        raise dt.InputError(f"the model's chat template refuses these messages: {error}") from None
    parts = tokenizer(text.split(cut), add_special_tokens=False, verbose=False)["input_ids"]
    return [token for part in parts for token in part]
