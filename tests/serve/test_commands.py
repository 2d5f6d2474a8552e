"""`dtorch serve` and `dtorch chat`."""

import io
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import dtorch_core as dt
import dtorch_models as dm
from dtorch_core.cli import main
from dtorch_serve import _commands, create_app
from pipelined import named_mesh
from serve.tiny import plain_text, save_tiny_model, serving, tiny_model, wait_until


def dtorch(*args):
    with pytest.raises(SystemExit) as caught:
        main(list(map(str, args)))
    return caught.value.code


def test_sigterm_drains_and_no_prompt_is_logged(tmp_path, capfd, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "dtorch")
    ports, engines, go_on = [], [], threading.Event()
    listen, engine_type = _commands.listen, dm.Engine

    def noting_port(*args, **options):
        ports.append((listener := listen(*args, **options)).getsockname())
        return listener

    monkeypatch.setattr(_commands, "listen", noting_port)
    monkeypatch.setattr(
        dm, "Engine", lambda *a, **k: engines.append(engine_type(*a, **k)) or engines[0], False
    )

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(ports[0]) != 0

    def use():
        wait_until(lambda: engines, 200)
        try:
            client = openai.OpenAI(
                base_url="http://{}:{}/v1".format(*ports[0]), api_key="s3cret", max_retries=0
            )
            with pytest.raises(openai.BadRequestError):
                client.completions.create(model="m", prompt="PRIVATE" * 99, extra_query={"q": "PRIVATE"})
            engines[0].submit([1], max_tokens=1, listener=lambda reply: go_on.wait(60))
            stream = client.completions.create(model="m", prompt="PRIVATE", temperature=0, stream=True)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
        wait_until(is_closed)
        go_on.set()
        return "".join(chunk.choices[0].text for chunk in stream)

    monkeypatch.setenv("DTORCH_API_KEY", "s3cret")
    with ThreadPoolExecutor(1) as thread:
        text = thread.submit(use)
        options = ["--mesh", "tp=2", "--port", 0, "--name", "m", "--max-batch", 1, "--device", "cpu"]
        assert dtorch("serve", save_tiny_model(tmp_path), *options) == 0
    assert text.result() == plain_text(*tiny_model(), "PRIVATE", 16)
    log = "".join(capfd.readouterr()) + caplog.text
    assert f"at http://127.0.0.1:{ports[0][1]}/v1" in log
    assert not re.search("PRIVATE|s3cret|Traceback", log)


def test_it_answers_on_worker_processes_until_one_dies():
    workers = pytest.importorskip("workers")
    dt.init("processes")
    mesh, (plain, tokenizer), go_on = named_mesh(tp=2), tiny_model(), threading.Event()
    pids = workers.pids(mesh)
    with (
        dm.Engine(dm.parallelize(tiny_model()[0], mesh), tokenizer, max_batch=1) as engine,
        serving(create_app(engine, "m")) as url,
        ThreadPoolExecutor(1) as thread,
    ):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        request = {"model": "m", "prompt": "Hello", "temperature": 0}
        assert client.completions.create(**request).choices[0].text == plain_text(
            plain, tokenizer, "Hello", 16
        )
        assert httpx.get(f"{url}/health", trust_env=False).status_code == 200

        engine.submit([1], max_tokens=1, listener=lambda reply: go_on.wait(60))
        stream, whole = (
            client.completions.create(**request, stream=True),
            thread.submit(client.completions.create, **request),
        )
        wait_until(lambda: engine.stats()["length"] == 2 and engine.stats()["waiting"] == 2)
        os.kill(pids[1], signal.SIGKILL)
        go_on.set()
        for call in (lambda: list(stream), whole.result, lambda: client.completions.create(**request)):
            with pytest.raises(openai.APIError, match="devices have stopped"):
                call()
        assert httpx.get(f"{url}/health", trust_env=False).status_code == 503


def test_health_finds_a_failure_while_no_request_is_open(monkeypatch):
    with dm.Engine(dm.parallelize(tiny_model()[0], named_mesh(tp=1)), max_batch=1) as engine:
        assert engine.is_healthy()

        def die(*args):
            raise dt.WorkerError("a worker died")

        monkeypatch.setattr(dt.Tensor, "local_tensors", die)
        assert not engine.is_healthy()
        with pytest.raises(dt.DTorchError, match="a worker died"):
            engine.submit([1])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--host", "::", "--api-key", " "], "one word"),
        (["--allow-origin", "*"], "expected an origin"),
        (["--port", "PORT"], "cannot listen"),
    ],
)
def test_refusals_are_one_line_and_need_no_torch(args, message):
    code = "import sys; sys.modules['torch'] = None; from dtorch_core.cli import main; main()"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        args = [x.replace("PORT", str(taken.getsockname()[1])) for x in args]
        line, env = [sys.executable, "-c", code, "serve", "model", *args], os.environ | {"DTORCH_API_KEY": ""}
        result = subprocess.run(line, capture_output=True, text=True, env=env)
    assert result.returncode and re.fullmatch(f"Error: .*{message}.*\n", result.stderr)


def test_chat_keeps_the_turns_that_fit(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.StringIO(f"Hi\n\nMore\n/reset\nHi\n{'a' * 70}\n{'b' * 60}\n/exit\nHi\n")
    )
    folder = save_tiny_model(tmp_path, context=72)
    assert dtorch("chat", folder, "--system", "S", "--max-new-tokens", 4, "--device", "cpu") == 0

    def answer(*texts):
        roles = ["system", "user", "assistant", "user"]
        return plain_text(
            *tiny_model(), [{"role": r, "content": x} for r, x in zip(roles, ["S", *texts], strict=False)], 4
        )

    out, err = capsys.readouterr()
    first = answer("Hi")
    assert out == f"{first}\n{answer('Hi', first, 'More')}\n{first}\n{answer('b' * 60)}\n"
    assert "takes fewer than 72" in err and "oldest turns" in err
