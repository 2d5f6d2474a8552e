"""Trainers that take seconds to import."""

import pytest
import torch

from models.tools.jobs import (
    BATCHES,
    MESH,
    adamw,
    assert_near,
    assert_same,
    assert_state_placed,
    llama,
    slow,
    spread,
    tokenizer,
    weights,
)

peft = pytest.importorskip("peft")
pytest.importorskip("accelerate")


@slow
@pytest.mark.parametrize("adapter", [False, True])
def test_trl_follows_plain_torch_and_resumes(adapter, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def run(sizes, name, resume=None):
        options = {
            "max_steps": 4,
            "save_steps": 2,
            "learning_rate": 1e-2,
            "adam_epsilon": 1e-4,
            "bf16": False,
        }
        options |= {
            "per_device_train_batch_size": 4,
            "use_cpu": True,
            "logging_steps": 1,
            "disable_tqdm": True,
        }
        trainer = trl.SFTTrainer(
            spread(llama(attention_dropout=0.2), sizes),
            trl.SFTConfig(str(tmp_path / name), **options),
            train_dataset=datasets.Dataset.from_dict({"input_ids": BATCHES.flatten(0, 1).tolist()}),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.2)
            if adapter
            else None,
        )
        trainer.train(resume_from_checkpoint=resume)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], weights(
            trainer.model
        )

    unbroken = run(MESH, "run")
    assert_near(unbroken, run(None, "plain"))
    assert_same(run(MESH, "run", str(tmp_path / "run/checkpoint-2")), unbroken)


@slow
def test_lightning_follows_plain_torch_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.losses = model, []

        def training_step(self, ids):
            self.log("loss", loss := self.model(input_ids=ids, labels=ids).loss)
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return adamw(self)

    def fit(model, epochs, resume=None):
        options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(
            accelerator="cpu", devices=1, max_epochs=epochs, gradient_clip_val=1, **options
        )
        trainer.fit(Module(model), torch.utils.data.DataLoader(BATCHES[:2], None), ckpt_path=resume)
        return trainer

    unbroken = fit(spread(llama()), 2).lightning_module
    assert_near(unbroken.losses, fit(llama(), 2).lightning_module.losses)
    fit(spread(llama()), 1).save_checkpoint(tmp_path / "saved.ckpt")
    resumed = fit(spread(llama(1)), 2, tmp_path / "saved.ckpt")
    assert_state_placed(resumed.optimizers[0])
    assert_same(weights(resumed.lightning_module), weights(unbroken))
    assert_near(weights(fit(llama(1), 2, tmp_path / "saved.ckpt").lightning_module), weights(unbroken))
