"""Loading, stages and saving on real GPUs. The mesh is folded onto those present."""

import pytest
import torch

import dtorch_core as dt

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_a_pipeline_loads_runs_and_saves(tmp_path):
    pytest.importorskip("transformers")
    import dtorch_models as dm
    from pipelined import TEXT, assert_same, filled, llama

    plain = filled(llama)
    plain.save_pretrained(tmp_path / "first")
    dt.init("threads", fold=True)
    mesh = dt.init_device_mesh("cuda", (2, 2), mesh_dim_names=("tp", "pp"))
    model = dm.from_pretrained(tmp_path / "first", mesh, micro_batches=2)
    logits = model(**{name: value.cuda() for name, value in TEXT.items()}).logits
    assert_same(logits.full_tensor().cpu(), plain(**TEXT).logits)
    model.save_pretrained(tmp_path / "second")
    again = type(plain).from_pretrained(tmp_path / "second")
    torch.testing.assert_close(again.state_dict(), plain.state_dict(), rtol=0, atol=0)
