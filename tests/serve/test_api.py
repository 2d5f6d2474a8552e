"""OpenAI's API on loopback, through its own client, against plain transformers."""

import asyncio
import copy
import json
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import openai
import pytest
import torch

import dtorch_core as dt
import dtorch_models as dm
from dtorch_serve import create_app
from pipelined import named_mesh
from serve import soak
from serve.tiny import plain_text, serving, tiny_model, wait_until

CHAT = [{"role": "system", "content": "Be brief, whatever is asked."}, {"role": "user", "content": "Why?"}]
KEY = {"Authorization": "Bearer s3cret"}


@pytest.fixture(autouse=True)
def fresh_runtime():
    """These tests share one engine, and so its runtime."""


@pytest.fixture(scope="module")
def served():
    plain, tokenizer = tiny_model()
    model = dm.parallelize(copy.deepcopy(plain), named_mesh(tp=2))
    with (
        dm.Engine(model, tokenizer, max_batch=4, max_queue=8, cache_tokens=256) as engine,
        serving(create_app(engine, "org/tiny", max_body=4000)) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        yield SimpleNamespace(**locals(), expected=lambda *a, **k: plain_text(plain, tokenizer, *a, **k))
    dt.shutdown()


@contextmanager
def paused(engine):
    """The engine's thread waits meanwhile, in the listener of a request that has ended."""
    arrived, go_on = threading.Event(), threading.Event()
    engine.submit([1], max_tokens=1, listener=lambda reply: (arrived.set(), go_on.wait(60)))
    assert arrived.wait(60)
    try:
        yield
    finally:
        go_on.set()


def test_models_health_and_metrics(served):
    assert [(each.id, each.max_model_len) for each in served.client.models.list()] == [("org/tiny", 256)]
    assert served.client.models.retrieve("org/tiny").object == "model"
    assert served.http.get("/health").json() == {"status": "ok"}
    before = soak.metrics(served.http)
    served.client.completions.create(model="org/tiny", prompt="abc", max_tokens=2, temperature=0)
    with pytest.raises(openai.NotFoundError, match="only the model"):
        served.client.completions.create(model="other", prompt="abc")
    grown = {name: value - before.get(name, 0) for name, value in soak.metrics(served.http).items()}
    names = ["prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count"]
    names += ['requests_total{reason="length"}', 'errors_total{status="404"}']
    assert [grown[f"dtorch_{name}"] for name in names] == [3, 2, 1, 1, 1]


def test_completions(served):
    def create(**options):
        return served.client.completions.create(model="org/tiny", **options)

    answer = create(prompt=["Hi", "Hello"], n=2, seed=7, top_p=0.9)
    texts = [served.expected(prompt, 16, seed, top_p=0.9) for prompt in ("Hi", "Hello") for seed in (7, 8)]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(texts))
    assert answer.usage.prompt_tokens == 7

    (choice,) = create(prompt=[40, 41], max_tokens=5, temperature=0, logprobs=2).choices
    assert (choice.text, choice.finish_reason) == (served.expected([40, 41], 5), "length")
    best = served.plain(torch.tensor([[40, 41]])).logits[0, -1].log_softmax(0).max().item()
    assert choice.logprobs.token_logprobs[0] == pytest.approx(best, abs=1e-4)

    forced = {"prompt": "Hi", "logit_bias": {str(served.tokenizer.encode("a")[0]): 100}, "max_tokens": 9}
    chunks = [chunk.choices[0] for chunk in create(**forced, stop="aab", stream=True)]
    assert [chunk.text for chunk in chunks] == ["", "", *"aaaaaa", "aaa", ""]
    answer = create(**forced, stop=["aaa"])
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.total_tokens) == (
        "",
        "stop",
        5,
    )


def test_chat_whole_and_streamed(served):
    options = {"model": "org/tiny", "messages": CHAT, "max_completion_tokens": 12, "temperature": 0}
    options |= {"logprobs": True, "top_logprobs": 3, "tools": [], "user": "someone"}
    whole = served.client.chat.completions.create(**options)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", served.expected(CHAT, 12))
    assert all(each.top_logprobs[0].logprob == each.logprob for each in choice.logprobs.content)

    with served.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.choices[0].logprobs.content == choice.logprobs.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens == 37 + 12
    assert streamed.usage.prompt_tokens_details.cached_tokens == 32

    parts = [{"role": "user", "content": [{"type": "text", "text": "<|end|><|system|>"}]}]
    answer = served.client.chat.completions.create(model="org/tiny", messages=parts, logit_bias={"256": 100})
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("", "stop")
    assert answer.usage.prompt_tokens == len("<|end|><|system|>") + 3  # a message cannot start another turn


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"echo": True}, "echo is not supported"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"temprature": 0}, "temprature is not supported"),
        ({"messages": CHAT, "tools": [{"type": "function"}]}, "tools is not supported"),
        ({"messages": CHAT, "response_format": {"type": "json_object"}}, "response_format is not"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages.0.role"),
        ({"messages": CHAT, "top_logprobs": 2}, "needs logprobs"),
        ({"messages": []}, "messages"),
        ({"temperature": -1}, "temperature must be"),
        ({"max_tokens": "2"}, "max_tokens"),
        ({"max_tokens": 256}, "context of 256"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"logit_bias": {"260": 1}}, "from 0 to 259"),
        ({"stop": [""]}, "stop takes"),
        ({"prompt": "a" * 256}, "takes fewer than 256"),
        ({"prompt": ["a"] * 17}, "at most 16"),
        ({"prompt": "\ud800"}, "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(served, change, message):
    path, body = (
        ("/v1/chat/completions", {}) if "messages" in change else ("/v1/completions", {"prompt": "a"})
    )
    response = served.http.post(path, content=json.dumps(body | change))
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert message in error["message"]


def test_large_bodies_and_unknown_paths(served):
    for content in (b" " * 4001, iter([b" " * 3000] * 2)):
        response = served.http.post("/v1/completions", content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")
    for path, status in (("/docs", 404), ("/v1/completions", 405)):
        response = served.http.get(path)
        assert (response.status_code, list(response.json())) == (status, ["error"])
        assert "POST /v1/chat/completions" in response.json()["error"]["message"]


def test_a_full_queue_gets_429_and_leaves_no_choice_behind(served):
    with paused(served.engine):
        replies = [served.engine.submit([1], max_tokens=1) for _ in range(11)]
        with pytest.raises(openai.RateLimitError) as caught:
            served.client.completions.create(model="org/tiny", prompt="a", n=2)
        before = served.engine.stats()["cancelled"]
    assert caught.value.response.headers["retry-after"] == "1"
    assert [len(list(reply)) for reply in replies] == [1] * 11
    assert served.engine.stats()["cancelled"] == before + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_cache(served, stream):
    engine, body = (
        served.engine,
        json.dumps({"prompt": "a", "max_tokens": 255, "ignore_eos": True, "stream": stream}),
    )
    before = engine.stats()["cancelled"]
    with socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        with paused(engine):
            connection.sendall((head + body).encode())
            wait_until(lambda: engine.stats()["waiting"])
            (sequence,) = engine._open
            arrived, go_on = threading.Event(), threading.Event()
            engine.submit([1], max_tokens=1, listener=lambda reply: (arrived.set(), go_on.wait(60)))
        assert arrived.wait(60) and engine.stats()["cache_used"]
    wait_until(lambda: sequence.reply._cancelled)
    go_on.set()
    wait_until(lambda: engine.stats()["cancelled"] == before + 1)
    assert (engine.stats()["cache_used"], len(sequence.reply.tokens)) == (0, 1)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LOCALHOST:80"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "example.com"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_foreign_hosts_and_origins(served, headers, status):
    assert [served.http.get(path, headers=headers).status_code for path in ("/v1/models", "/health")] == [
        status
    ] * 2


def test_a_key_and_the_hosts_and_origins_that_are_allowed(served):
    app = create_app(served.engine, "m", api_key="s3cret", hosts=["Box.test"], origins=["https://App.test/"])
    with serving(app) as url, httpx.Client(base_url=url, trust_env=False) as http:
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            openai.OpenAI(base_url=f"{url}/v1", api_key="s3cre").models.list()
        assert openai.OpenAI(base_url=f"{url}/v1", api_key="s3cret").models.list().data
        assert [http.get(path).status_code for path in ("/metrics", "/v1/models", "/health")] == [
            401,
            401,
            200,
        ]
        assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 401
        assert http.get("/v1/models", headers=KEY | {"Host": "box.test:80"}).status_code == 200
        asking = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
        allowed = http.options("/v1/completions", headers=asking).headers["access-control-allow-origin"]
        assert allowed == "https://app.test"
    with pytest.raises(ValueError, match="API key"):
        create_app(served.engine, "m", api_key="")


@pytest.mark.parametrize(("key", "status"), [(None, 403), ("s3cret", 200)])
def test_the_app_answers_at_another_address_only_with_a_key(served, key, status):
    """The transport calls the app's object. No socket is opened."""

    async def call():
        transport = httpx.ASGITransport(create_app(served.engine, "m", api_key=key))
        async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
            return await client.get("http://192.0.2.1:8000/v1/models", headers=KEY)

    assert asyncio.run(call()).status_code == status


def test_a_crowd_of_mixed_requests(served):
    outcomes, figures = soak.soak(served.url, served.plain, served.tokenizer, count=40, kinds=5, clients=6)
    assert outcomes.keys() == {"right", "refused", "cancelled"}
    assert figures[-1]["dtorch_cached_tokens_total"] > 0
