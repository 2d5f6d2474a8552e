"""Many mixed requests at once, a tenth of them cancelled or malformed: none may be wrong or lost.

Each kind of request is first sent alone, and its text checked against plain transformers. In the crowd it
must get the same text and log probabilities. As a script, this also watches the server's memory.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import torch
import transformers

from serve.tiny import plain_text, save_tiny_model, wait_until

WORDS = ["why", "is", "the", "sky", "blue", "tell", "me", "a", "story", "about", "日本", "rain", "?", "\n"]
SYSTEM = {"role": "system", "content": "You are brief, and you answer in plain words, whatever is asked."}
MALFORMED = [
    b"{",
    b'{"prompt": []}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "echo": true}',
    b'{"prompt": "a", "max_tokens": 99999999}',
    b'{"prompt": ["a", ""], "stream": true}',
]
MOST_GROWTH = 0.02


def some_request(rng):
    text = " ".join(rng.choices(WORDS, k=rng.choice([1, 4, 12, 24])))
    body = {"max_tokens": rng.choice([1, 5, 20, 40]), "temperature": 0}
    if rng.random() < 0.4:
        body |= {"temperature": 0.9, "seed": rng.randrange(1000), "top_p": rng.choice([1.0, 0.8])}
    if rng.random() < 0.2:
        body["stop"] = [rng.choice("aeiot")]
    scored = rng.random() < 0.3
    if rng.random() < 0.5:
        return body | {"prompt": text, "logprobs": 1 if scored else None}
    messages = [SYSTEM] * (rng.random() < 0.7) + [{"role": "user", "content": text}]
    return body | {"messages": messages, "logprobs": scored}


def ask(client, body, stream=False, leaves=False):
    """The text, log probabilities and finish reason."""
    path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    with client.stream("POST", path, json=body | {"stream": stream}) as response:
        assert response.status_code == 200, response.read()
        if leaves:
            return None
        events = response.read().decode().split("\n\n")
    if stream:
        assert events[-2:] == ["data: [DONE]", ""]
    text, logprobs = "", []
    for event in events[:-2] if stream else events:
        (choice,) = json.loads(event.removeprefix("data: "))["choices"]
        text += choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]
        scores = choice["logprobs"] or {}
        logprobs += scores.get("token_logprobs", []) + [x["logprob"] for x in scores.get("content", [])]
    return text, logprobs, choice["finish_reason"]


def metrics(client):
    return {k: float(v) for k, v in re.findall(r"^([a-z]\S+) (\S+)$", client.get("/metrics").text, re.M)}


def soak(url, plain, tokenizer, count, kinds, clients, seed=0):
    """The count of each outcome, and the server's metrics after each fifth of the requests."""
    rng, outcomes, figures = random.Random(seed), Counter(), []
    bodies = [some_request(rng) for _ in range(kinds)]
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        alone = [ask(client, body) for body in bodies]
        for body, (text, _, _) in zip(bodies, alone, strict=True):
            options = {key: body[key] for key in ("seed", "temperature", "top_p") if "seed" in body}
            prompt = body.get("prompt") or body["messages"]
            wanted = plain_text(plain, tokenizer, prompt, body["max_tokens"], **options)
            assert text == (wanted.partition(body["stop"][0])[0] if "stop" in body else wanted), body

        def send(task):
            kind, chance, stream = task
            if chance < 0.05:
                response = client.post("/v1/completions", content=MALFORMED[kind % len(MALFORMED)])
                return "refused" if response.status_code == 400 and response.json()["error"] else "wrong"
            if chance < 0.1:
                return ask(client, bodies[kind] | {"max_tokens": 60}, True, leaves=True) or "cancelled"
            return "right" if ask(client, bodies[kind], stream) == alone[kind] else "wrong"

        def is_idle():
            now = metrics(client)
            return not any(
                now[f"dtorch_{x}"] for x in ("requests_running", "requests_waiting", "cache_used_tokens")
            )

        with ThreadPoolExecutor(clients) as threads:
            for _ in range(5):
                tasks = [(rng.randrange(kinds), rng.random(), rng.random() < 0.5) for _ in range(count // 5)]
                outcomes.update(threads.map(send, tasks))
                wait_until(is_idle)
                figures.append(metrics(client))
                print(dict(outcomes), flush=True)
    return outcomes, figures


@contextmanager
def command(model, options):
    """The URL of `dtorch serve`, in a process of its own."""
    line = [sys.executable, "-c", "from dtorch_core.cli import main; main()", "serve", model, "--port", "0"]
    with subprocess.Popen([*line, *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"http://\S+(?=/v1)", log)):
                log += server.stderr.readline() or sys.exit(f"the server did not start:\n{log}")
            yield found[0]
        finally:
            server.terminate()
            print(server.stderr.read(), end="")
    assert server.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `dtorch serve`.")
    parser.add_argument("--model", help="a hub name or a folder; by default a tiny random one")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or save_tiny_model(folder)
        plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        # A small cache, so that pages are reused.
        with command(model, ["--mesh", "tp=2", "--device", "cpu", "--cache-tokens", "768", *options]) as url:
            outcomes, figures = soak(url, plain, tokenizer, args.requests, 60, 24, args.seed)
    megabytes = [round(each["process_resident_memory_bytes"] / 1e6, 1) for each in figures]
    print(f"The server's memory after each fifth, MB: {megabytes}")
    print({name: int(value) for name, value in figures[-1].items() if re.match("dtorch_.*_total", name)})
    if outcomes["wrong"] or megabytes[-1] > megabytes[1] * (1 + MOST_GROWTH):
        sys.exit(f"a reply was wrong, or memory grew by over {MOST_GROWTH:.0%} after the first two fifths")


if __name__ == "__main__":
    main()
