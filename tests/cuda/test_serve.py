"""The server on GPUs, against plain torch on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dtorch_core as dt
import dtorch_models as dm
from on_cuda import NEEDS_GPU

for name in ("transformers", "fastapi", "uvicorn", "prometheus_client", "dtorch_serve"):
    pytest.importorskip(name)
httpx = pytest.importorskip("httpx")
pytestmark = NEEDS_GPU


@pytest.mark.timeout(900)
def test_it_answers_several_requests_from_a_paged_cache():
    from dtorch_serve import create_app
    from serve.tiny import plain_text, serving, tiny_model

    (plain, tokenizer), prompts = tiny_model(), ["Why is the sky blue?", "Why is the sky blue at noon?"]
    mesh = dt.init_device_mesh("cuda", (min(2, torch.cuda.device_count()),), mesh_dim_names=("tp",))
    model = dm.parallelize(tiny_model()[0], mesh)
    with (
        dm.Engine(model, tokenizer, max_batch=2, chunk=16, cache_tokens=96) as engine,
        serving(create_app(engine, "m")) as url,
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(2) as threads,
    ):

        def ask(prompt):
            body = {"prompt": prompt, "max_tokens": 6, "temperature": 0}
            return client.post("/v1/completions", json=body).json()["choices"][0]["text"]

        assert list(threads.map(ask, prompts)) == [plain_text(plain, tokenizer, x, 6) for x in prompts]
        assert client.get("/health").status_code == 200
        assert (engine.unpaged, engine.stats()["cached_tokens"]) == (None, 16)
