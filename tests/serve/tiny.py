"""A tiny chat model whose tokens are bytes, and a server for it on loopback."""

import socket
import threading
import time
from contextlib import contextmanager

import tokenizers
import torch
import transformers
import uvicorn

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
SPECIAL = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]


def tiny_model(context=256):
    """The plain model and its tokenizer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({char: k for k, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"vocab_size": 260, "num_key_value_heads": 2, "max_position_embeddings": context}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, eos_token_id=256, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config).eval(), tokenizer


def save_tiny_model(folder, **options):
    for part in tiny_model(**options):
        part.save_pretrained(folder)
    return folder


def plain_text(model, tokenizer, prompt, count, seed=None, **options):
    """What plain transformers adds to a text, a conversation or tokens."""
    if isinstance(prompt, str):
        prompt = tokenizer.encode(prompt)
    elif isinstance(prompt[0], dict):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    if seed is not None:
        torch.manual_seed(seed)
        options = {"do_sample": True, "top_k": 0} | options
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)


@contextmanager
def serving(app):
    """The URL at which the app answers meanwhile."""
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", timeout_keep_alive=120)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(60)


def wait_until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)
