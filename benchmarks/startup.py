"""What `dtorch generate` costs beyond its tokens: the first run, what later runs build, and its memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from command import PROMPT, command_line
from huggingface_hub import hf_hub_download
from timing import Row, row, summary

from models import GPT2, SMOL

CACHES = ("DTORCH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")

# transformers imports its modules on first use, so a bare import of it loads next to nothing.
IMPORTS = "import torch; from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM"
BARE_IMPORTS = "import torch, transformers"

# A process inherits the peak of the one that starts it, so a small one comes between.
PEAK = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(code)
"""


def cost(line: list[str], caches: Path) -> tuple[float, float]:
    """A command's seconds, and its peak resident megabytes, mapped files included."""
    environment = os.environ | {name: str(caches / name) for name in CACHES}
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", PEAK, *line], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{line} exited {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - started, int(done.stdout) / 1e6


def files(folder: Path) -> set[tuple[Path, int]]:
    """One that is written again counts as another. Empty files are locks."""
    found = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
    return {(path, stat.st_mtime_ns) for path, stat in found.items() if stat.st_size}


def run(device: str, rounds: int) -> list[Row]:
    if device != "cpu":
        return []
    checkpoint = os.path.getsize(hf_hub_download(SMOL, "model.safetensors")) / 1e6
    seconds, megabytes, built = defaultdict(list), defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch:
        cost(command_line(tokens=1), caches := Path(scratch, "untimed"))  # it may download the tokenizer
        seen = files(caches)
        built["first run"] = [len(seen)]
        for line in (command_line(prompt=PROMPT * 20, tokens=40), command_line(GPT2, tokens=20)):
            cost(line, caches)
        built["later runs"], built["nothing"] = [len(files(caches) - seen)], [0]
        for turn in range((rounds + 1) // 2):  # each builds the native pack again
            caches = Path(scratch, str(turn))
            seconds["first run"].append(cost(command_line(), caches)[0])
            taken, peak = cost(command_line(), caches)
            seconds["second run"].append(taken)
            megabytes["the whole process"].append(peak)
            for code in (IMPORTS, BARE_IMPORTS):
                megabytes[f"`{code}`"].append(cost([sys.executable, "-c", code], caches)[1])
            megabytes["beyond the imports"].append(peak - megabytes[f"`{IMPORTS}`"][-1])
    megabytes["the checkpoint"] = [checkpoint]
    waits, counts, peaks = ({k: summary(v) for k, v in each.items()} for each in (seconds, built, megabytes))
    return [
        row("Its first run, with empty caches", "s", waits, "first run", "second run", 15, excess=True),
        row("Built for another length and model", "files", counts, "later runs", "nothing", 0, excess=True),
        row("Its peak memory beyond the imports", "MB", peaks, "beyond the imports", "the checkpoint", 1.4),
    ]
