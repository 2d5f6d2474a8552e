"""`torch.distributed.checkpoint`, in one process and with no process group."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from models.tools.jobs import (
    BATCHES,
    MESH,
    OTHER_MESH,
    adamw,
    assert_near,
    assert_same,
    assert_state_placed,
    llama,
    slow,
    spread,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Job:
    def __init__(self, model):
        self.model, self.optimizer = model, adamw(model)

    def state_dict(self):
        return [*get_state_dict(self.model, self.optimizer), torch.get_rng_state()]

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        torch.set_rng_state(state[2])


@pytest.mark.parametrize("background", [False, pytest.param(True, marks=slow)])
def test_a_job_resumes_anywhere(background, tmp_path):
    job = Job(spread(llama(attention_dropout=0.2)))
    train(job.model, job.optimizer, BATCHES[:2])
    saving = (dcp.async_save if background else dcp.save)({"job": job}, checkpoint_id=tmp_path / "saved")
    train(job.model, job.optimizer, BATCHES[2:])
    metadata = saving.result() if background else saving
    assert metadata.storage_meta.checkpoint_id == tmp_path / "saved"
    for sizes in (MESH,) if background else (MESH, OTHER_MESH, None):
        resumed = Job(spread(llama(1, attention_dropout=0.2), sizes))
        dcp.load({"job": resumed}, checkpoint_id=tmp_path / "saved")
        if sizes:
            assert_state_placed(resumed.optimizer)
        train(resumed.model, resumed.optimizer, BATCHES[2:])
        (assert_same if sizes == MESH else assert_near)(weights(resumed.model), weights(job.model))


@slow
def test_the_writers_options_hold(tmp_path):
    model, plain = spread(llama(tie_word_embeddings=False), OTHER_MESH), llama(1, tie_word_embeddings=False)
    dcp.save(model.state_dict(), storage_writer=dcp.FileSystemWriter(tmp_path / "a", thread_count=2))
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        dcp.save(model.state_dict(), storage_writer=dcp.FileSystemWriter(tmp_path / "a", overwrite=False))
    dcp.load(plain.state_dict(), checkpoint_id=tmp_path / "a")
    assert_same(weights(plain), weights(model))
    dcp.save(model.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "b")))
    other = spread(llama(2, tie_word_embeddings=False))
    dcp.load(other.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "b")))
    assert_same(weights(other), weights(model))


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    dcp.save(llama().state_dict(), checkpoint_id=tmp_path)
    before = weights(model := spread(llama(1, intermediate_size=8)))
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch.*_proj.weight"):
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_same(weights(model), before)


def test_a_checkpoint_that_is_cut_short_changes_nothing(tmp_path):
    dcp.save(llama().state_dict(), checkpoint_id=tmp_path)
    (data := tmp_path / "__0_0.distcp").write_bytes(data.read_bytes()[:-1])
    before = weights(model := spread(llama(1)))
    with pytest.raises(dcp.CheckpointException, match=r"0\.distcp is missing or cut short"):
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_same(weights(model), before)
