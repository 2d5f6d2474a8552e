"""Fine-tune a language model on a text file with Trainer and LoRA, its weights sharded over several devices.

    python examples/finetune.py
    python examples/finetune.py --text book.txt --steps 200 --mesh fsdp=4 --device cuda

The run stops halfway, starts afresh from its checkpoint, and saves the adapter in OUTPUT/adapter. Run it
again after a crash, with any mesh, and it goes on from the last checkpoint. NOT RUN on a GPU.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import dtorch_core as dt
import dtorch_models as dm


class StopAt(transformers.TrainerCallback):
    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args, state, control, **kwargs) -> None:
        if state.global_step >= self.step:
            control.should_save = control.should_training_stop = True


def mesh_dims(text: str) -> dict[str, int]:
    return {name.strip(): int(size) for name, size in (part.split("=") for part in text.split(","))}


def train(args: argparse.Namespace, rows: torch.Tensor, until: int) -> peft.PeftModel:
    """Load the model, resume from the last checkpoint if there is one, and train up to step `until`."""
    mesh = dt.init_device_mesh(args.device, tuple(args.mesh.values()), mesh_dim_names=tuple(args.mesh))
    model = dm.from_pretrained(args.model, mesh, dtype=torch.float32)  # in place of AutoModel's

    transformers.set_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(model, lora)
    arguments = transformers.TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,  # Trainer sees one device, so this is the whole batch
        learning_rate=1e-3,
        logging_steps=1,
        save_steps=50,
        save_total_limit=2,
        use_cpu=args.device == "cpu",
        disable_tqdm=True,
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[StopAt(until)])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md", help="in UTF-8")
    parser.add_argument("--mesh", type=mesh_dims, default="fsdp=2", help="such as fsdp=2,tp=2")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="the rows in a step")
    parser.add_argument("--length", type=int, default=64, help="the tokens in a row")
    parser.add_argument("--output", default="finetuned", help="the folder of the checkpoints")
    args = parser.parse_args()
    if min(args.steps, args.length) < 2 or args.batch < 1:
        parser.error("--steps and --length must be 2 or more, and --batch 1 or more")
    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")

    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    if len(tokens) < args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens, and a row takes {args.length}")
    rows = torch.tensor(tokens).unfold(0, args.length, args.length)

    Path(args.output).mkdir(parents=True, exist_ok=True)
    if get_last_checkpoint(args.output) is None:
        train(args, rows, args.steps // 2)
        print(f"stopped at step {args.steps // 2}")
    print(f"resuming from {get_last_checkpoint(args.output)}")
    train(args, rows, args.steps).save_pretrained(adapter := Path(args.output, "adapter"))
    print(f"saved {adapter}, which dm.from_pretrained and transformers both load")


if __name__ == "__main__":
    main()
