"""Random programs of what users do to a model, each run with DTorch and on plain torch.

    python -m models.user_programs [COUNT [SEED]]

A program is a model, a mesh and a list of steps. A step is a method of `User` with its arguments.
"""

import copy
import gc
import io
import sys
import time
import warnings
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import peft
import torch
import transformers
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
from dtorch_core import extend
from pipelined import named_mesh

VOCABULARY, WIDTH = 20, 16
IDS = torch.randint(3, VOCABULARY - 3, (4, 4), generator=torch.Generator().manual_seed(0))
MESHES = [{"tp": 2}, {"dp": 2}, {"pp": 2}, {"tp": 3}, {"tp": 4}, {"dp": 2, "tp": 2}, {"tp": 2, "pp": 2}]
MESHES += [{"dp": 3}, {"dp": 2, "pp": 2}]
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.02, momentum=0.9),
    # A large eps keeps rounding in a gradient near zero from becoming a whole step.
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=0.01),
    "fused": partial(torch.optim.Adam, lr=0.01, eps=0.01, fused=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.01, eps=0.01, foreach=True),
}
SEEN = defaultdict(list)  # by the hooks. A global, so that copies and pickles of a model report here too


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x.transpose(1, 2)).transpose(1, 2)).tanh())


class Own(nn.Module):
    """A model of the user's, with buffers and a weight of its own, which takes a dict."""

    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch):
        return self.head(self.blocks(self.table(batch["ids"]) * self.scale))


@cache
def template(name):
    torch.manual_seed(0)
    if name == "own":
        return Own()
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "num_attention_heads": 4,
        "initializer_range": 0.2,
    }
    sizes |= {"bos_token_id": None, "eos_token_id": None, "num_hidden_layers": 2 if name == "llama" else 1}
    if name == "gpt2":
        config = transformers.GPT2Config(**sizes, n_positions=16, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    elif name == "llama":
        config = transformers.LlamaConfig(**sizes, intermediate_size=24, num_key_value_heads=2)
    else:
        config = transformers.Qwen3Config(
            **sizes, intermediate_size=24, num_key_value_heads=1, head_dim=4, tie_word_embeddings=True
        )
    return transformers.AutoModelForCausalLM.from_config(config)


class Marked(nn.Parameter):
    pass


def plain(value):
    """A copy in which every tensor is plain, and detached. All reads start before the first is awaited."""
    leaves, form = torch.utils._pytree.tree_flatten(value)
    with extend.one_batch():
        reads = {id(x): x for x in leaves if isinstance(x, dt.Tensor)}
        reads = {key: x.full_tensor_async() for key, x in reads.items()}

    def read(x):
        if isinstance(x, dt.Tensor):
            return reads[id(x)].result()
        return x.detach().clone() if isinstance(x, torch.Tensor) else x

    return form.unflatten(list(map(read, leaves)))


def pick(items, index):
    items = list(items)
    return items[index % len(items)]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def on_output(key, module, args, output):
    SEEN[key].append(plain(output))
    return output * 0.9


def on_input(key, module, args):
    SEEN[key].append(plain(args))


def on_backward(key, module, of_inputs, of_outputs):
    SEEN[key].append(plain(of_outputs))


def on_gradient(key, grad):
    SEEN[key].append(plain(grad))
    return grad / 2


def on_accumulated(key, parameter):
    SEEN[key].append(plain(parameter.grad))


class User:
    """What each step returns is compared. `sizes` is None in the run on plain torch."""

    def __init__(self, name, sizes):
        self.name, self.sizes, self.spread = name, sizes, False
        self.model = copy.deepcopy(template(name))
        self.optimizer, self.saved, self.handles, self.held = None, None, [], []

    def layers(self):
        kinds = nn.Linear, nn.Embedding, nn.BatchNorm1d, nn.LayerNorm, transformers.Conv1D
        found = self.model.named_modules()
        return [
            (name, x) for name, x in found if isinstance(x, kinds) or type(x).__name__.endswith("RMSNorm")
        ]

    def adapted(self):
        return isinstance(self.model, peft.PeftModel)

    def logits(self, ids, entry="call"):
        call = self.model.forward if entry == "forward" else self.model
        return call({"ids": ids}) if self.name == "own" else call(input_ids=ids).logits

    def parallelize(self):
        self.held = list(self.model.parameters())
        if self.sizes:
            example = {"batch": {"ids": IDS}} if self.name == "own" else None
            dm.parallelize(self.model, named_mesh(**self.sizes), example_inputs=example)
        self.spread = True

    def make_optimizer(self, kind):
        self.optimizer = OPTIMIZERS[kind](self.model.parameters())

    def hook(self, kind, index):
        (_, layer), key = pick(self.layers(), index), len(self.handles)
        register, hook = {
            "output": (layer.register_forward_hook, on_output),
            "input": (layer.register_forward_pre_hook, on_input),
            "backward": (layer.register_full_backward_hook, on_backward),
            "gradient": (layer.weight.register_hook, on_gradient),
            "accumulated": (layer.weight.register_post_accumulate_grad_hook, on_accumulated),
        }[kind]
        if layer.weight.requires_grad or kind in ("output", "input", "backward"):
            self.handles.append(register(partial(hook, key)))

    def unhook(self, index):
        if self.handles:
            pick(self.handles, index).remove()

    def tie(self, how, index):
        layers = [x for _, x in self.layers()]
        form = (lambda x: x.t()) if how == "transpose" else (lambda x: x)
        pairs = [
            (a, b)
            for a in layers
            for b in layers
            if a is not b and a.weight.shape == b.weight.shape[:: -1 if how == "transpose" else 1]
        ]
        a, b = pick(pairs, index)
        if how == "object":
            a.weight = b.weight
        elif how == "data":
            a.weight.data = b.weight.data
        else:
            a.weight = nn.Parameter(form(b.weight.data))

    def freeze(self, index):
        weight = pick(self.model.parameters(), index)
        weight.requires_grad_(not weight.requires_grad)

    def mark(self, index):
        _, layer = pick(self.layers(), index)
        layer.weight = Marked(torch.randn(layer.weight.shape, dtype=layer.weight.dtype) / 4)
        layer.weight.no_decay = True

    def replace(self, index):
        name, old = pick(self.layers(), index)
        if isinstance(old, nn.Linear):
            new = nn.Linear(old.in_features, old.out_features, dtype=old.weight.dtype)
        elif isinstance(old, nn.Embedding):
            new = nn.Embedding(*old.weight.shape, dtype=old.weight.dtype)
        else:
            new = copy.deepcopy(old)
        self.model.set_submodule(name, new)

    def rebuild(self, index):
        _, layer = pick(self.layers(), index)
        weight = layer.weight.data
        layer.weight = nn.Parameter(weight.new_ones(weight.numel()).view_as(weight).mul(0.1).add_(weight))

    def write(self, index):
        pick(self.model.parameters(), index).data.mul_(0.8).add_(0.01)

    def cast(self, dtype):
        self.model.to(dtype)
        self.optimizer = None  # its state has the old dtype

    def copy(self, how):
        both = self.model, self.optimizer
        if how == "deepcopy":
            self.model, self.optimizer = copy.deepcopy(both)
        elif not self.adapted():
            self.model, self.optimizer = through_a_file(both)
            if self.spread:
                self.parallelize()

    def adapt(self, index):
        targets = {"own": ["up", "down", "head", "table"], "gpt2": ["c_attn", "c_proj", "c_fc"]}.get(
            self.name, ["k_proj", "v_proj", "q_proj", "o_proj", "down_proj", "embed_tokens"]
        )
        chosen = [pick(targets, index), pick(targets, index // 6)]
        config = peft.LoraConfig(r=2, target_modules=chosen, init_lora_weights=False)
        if not self.adapted():
            self.model = peft.get_peft_model(self.model, config)
        elif "second" not in self.model.peft_config:
            self.model.add_adapter("second", config)
            self.model.set_adapter("second")

    def merge(self):
        if self.adapted():
            self.model = self.model.merge_and_unload().requires_grad_()

    def resize(self, more):
        if self.name != "own" and not self.adapted():
            self.model.zero_grad()
            self.model.resize_token_embeddings(VOCABULARY + more, mean_resizing=False)
            self.optimizer = None  # its state has the old shape

    def save(self):
        self.saved = through_a_file((self.model.state_dict(), self.optimizer and self.optimizer.state_dict()))
        self.saved += (self.optimizer,)
        return self.saved[0]

    def load(self, assign, elsewhere):
        state, of_optimizer, optimizer = self.saved or (template(self.name).state_dict(), None, None)
        own = self.model.state_dict()
        state = {
            k: x for k, x in state.items() if k in own and (x.shape, x.dtype) == (own[k].shape, own[k].dtype)
        }
        if not elsewhere:
            state = copy.deepcopy(state)
        elif self.sizes and self.spread:
            mesh = named_mesh(dp=2, tp=3)
            cut = lambda x: [dt.Replicate(), dt.Shard(-1) if x.ndim else dt.Replicate()]  # noqa: E731
            state = {name: dt.distribute_tensor(x, mesh, cut(x)) for name, x in state.items()}
        else:
            state = plain(state)
        self.model.load_state_dict(state, strict=False, assign=assign)
        if optimizer is self.optimizer is not None:
            optimizer.load_state_dict(copy.deepcopy(of_optimizer))

    def train(self, rows, entry, then):
        self.model.train()
        logits = self.logits(IDS[:rows], entry)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), IDS[:rows].flatten().roll(1))
        if loss.requires_grad:
            loss.backward()
        if then != "nothing":
            self.optimizer = self.optimizer or OPTIMIZERS["sgd"](self.model.parameters())
            self.optimizer.step()
        if then == "step and zero":
            self.model.zero_grad()
        return loss

    @torch.no_grad()
    def generate(self, rows):
        self.model.eval()
        if self.name == "own":
            return self.logits(IDS[:rows])
        return self.model.generate(input_ids=IDS[:rows], max_new_tokens=5, pad_token_id=0)

    @torch.no_grad()
    def finish(self):
        weights = dict(self.model.named_parameters())
        if self.sizes:
            assert all(isinstance(x, dt.Tensor) for x in (*weights.values(), *self.model.buffers()))
        facts = {
            k: [x.requires_grad, isinstance(x, Marked), hasattr(x, "no_decay")] for k, x in weights.items()
        }
        grads = {name: x.grad for name, x in weights.items() if x.grad is not None}
        self.model.eval()
        return facts, grads, dict(self.model.state_dict(keep_vars=True)), self.held, self.logits(IDS)


def step(name, *arguments):
    return st.tuples(st.just(name), *(st.sampled_from(each) for each in arguments))


INDEX, FLAG = range(36), [False, True]
TRAIN = step("train", [4, 3], ["call", "forward"], ["step", "step and zero", "nothing"])
STEPS = st.one_of(
    TRAIN,
    step("make_optimizer", list(OPTIMIZERS)),
    step("hook", ["output", "input", "backward", "gradient", "accumulated"], INDEX),
    step("unhook", INDEX),
    step("tie", ["object", "data", "parameter", "transpose"], INDEX),
    step("freeze", INDEX),
    step("mark", INDEX),
    step("replace", INDEX),
    step("rebuild", INDEX),
    step("write", INDEX),
    step("cast", [torch.float64, torch.float32]),
    step("copy", ["deepcopy", "pickle"]),
    step("adapt", INDEX),
    step("merge"),
    step("resize", [3, -2, 4]),
    step("save"),
    step("load", FLAG, FLAG),
    step("generate", [1, 4]),
)


@dataclass
class Program:
    model: str
    mesh: dict
    steps: list


@st.composite
def programs(draw):
    steps = draw(st.lists(STEPS, min_size=3, max_size=8))
    if draw(st.booleans()):
        steps.insert(draw(st.integers(0, len(steps))), draw(TRAIN))
    steps.insert(draw(st.sampled_from(range(len(steps) + 1))), ("parallelize",))
    model = draw(st.sampled_from(["own", "llama", "qwen3", "gpt2"]))
    return Program(model, draw(st.sampled_from(MESHES)), [*steps, draw(TRAIN), ("finish",)])


def take(user, index, name, arguments):
    torch.manual_seed(index)
    SEEN.clear()
    return plain(getattr(user, name)(*arguments)), dict(SEEN)


@contextmanager
def one_thread():
    """These tensors are tiny, and idle intra-op threads would spin on the devices' cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def check(program):
    """Raise if DTorch differs. Returns False if plain torch refused a step, which ends the program there."""
    expected, actual = User(program.model, None), User(program.model, program.mesh)
    with warnings.catch_warnings(), one_thread():
        warnings.simplefilter("ignore")
        for index, (name, *arguments) in enumerate(program.steps):
            try:
                wanted = take(expected, index, name, arguments)
            except (RuntimeError, ValueError):
                return False
            torch.testing.assert_close(
                take(actual, index, name, arguments),
                wanted,
                rtol=2e-3,
                atol=2e-4,
                msg=lambda text, at=(index, name): f"at step {at}: {text}",
            )
    return True


def drawn(count, start):
    """Distinct programs. Those of one model and mesh are adjacent, since they share DTorch's caches."""
    found = {}

    @settings(database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(programs())
    def draw(program):
        found[repr(program)] = program

    while len(found) < count:
        seed(start)(draw)()
        start += 1
    return sorted(list(found.values())[:count], key=repr)


def main(count=2000, start=0):
    """List the programs that differ, and count the others."""
    transformers.logging.set_verbosity_error()
    tally = Counter()
    for index, program in enumerate(drawn(count, start)):
        if not index % 100:
            print(f"{index} run: {dict(tally)}, {time.process_time():.0f} s of CPU", flush=True)
            gc.collect()
            gc.freeze()  # or each full collection would walk all of torch and transformers
        try:
            tally["clean" if check(program) else "refused by plain torch"] += 1
        except Exception as error:
            tally["wrong"] += 1
            print(f"{program}\n  {type(error).__name__}: {' '.join(str(error).split())[:400]}", flush=True)
    print(f"{count} run: {dict(tally)}")
    return int(tally["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
