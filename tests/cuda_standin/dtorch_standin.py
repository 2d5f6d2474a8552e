"""Gives values to the stand-in: each operator runs its real CUDA host code, then gets the CPU's results.

The module's prefix matters: captures take any other Python code for the user's, and would guard its state.
"""

import collections
import contextlib
import ctypes
import itertools
import math
import sys
import threading
import traceback
import warnings

import torch
from dtorch_standin_references import DROPS, REFERENCES

_library = ctypes.CDLL(None)
_aten = torch.ops.aten
_Key = torch._C.DispatchKey
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_LAST_STOP = torch._C.DispatchKeySet(_Key.BackendSelect)  # before any device's kernel
_DEVICE_BIT = 1 << 55
_thread = threading.local()
_drawing = threading.Lock()

# ---- For tests

calls = collections.Counter()  # how often each ATen operator has run on a device of this process
missing = set()  # the operators that ran with no values


def counts():
    """This process's totals. Work inside a graph counts only in `graph_launches` and `nccl_bytes`."""
    names = ["launches", "graph_launches", "waits", "events", "nccl_calls", "nccl_bytes"]
    names += ["copies_to_device", "copies_to_host", "copies_on_device"]
    return {name: ctypes.c_long.in_dll(_library, f"standin_{name}").value for name in names}


# ---- Which operators get values how

# Their host code reads what a kernel wrote, or needs a library with no stand-in. Only the CPU kernel runs.
_CPU_ONLY = (
    "linalg", "_linalg", "_fft", "cholesky", "_cholesky", "triangular_solve", "geqrf", "ormqr", "lu_",
    "unique", "_unique", "isin", "equal", "histc", "median", "nanmedian", "mode", "multinomial",
)  # fmt: skip

# These launch nothing, or only through other operators. Sparse and nested tensors have no values.
_UNTOUCHED = (
    "set_", "resize", "_resize", "record_stream", "_local_scalar", "empty", "new_empty", "is_", "sym_",
    "_fused_sdp_choice", "_to_copy", "clone", "_pin", "lift", "detach", "_unsafe_view", "unsafe_", "_reshape",
    "_has_", "_cudnn_rnn_flatten", "_efficientzero", "_use_", "_nested", "_sparse", "sparse",
)  # fmt: skip

# ---- Arguments and results, on which torch's pytree would take half of a run


def _map(function, value, kind=torch.Tensor):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        mapped = [_map(function, each, kind) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, dict):
        return {name: _map(function, each, kind) for name, each in value.items()}
    return value


def _leaves(value):
    return [x for each in value for x in _leaves(each)] if isinstance(value, (list, tuple)) else [value]


# ---- Device memory, seen from the host


def _on_host(x):
    """A CPU tensor over the same memory. It does not keep that alive, as a graph does not."""
    if not x.is_cuda:
        return x
    view = torch.empty(0 if x.numel() else x.shape, dtype=x.dtype, device="cpu")
    if x.numel():
        memory = x.untyped_storage()
        address = memory.data_ptr() & ~_DEVICE_BIT
        storage = torch._C._construct_storage_from_data_pointer(address, view.device, memory.nbytes())
        view.set_(storage, x.storage_offset(), x.shape, x.stride())
    if x.is_conj() or x.is_neg():
        torch._C._set_conj(view, x.is_conj())
        torch._C._set_neg(view, x.is_neg())
    return view


def _to_device(value, device):
    result = torch.empty_like(value, device=device)
    _on_host(result).copy_(value)
    return result


def _fill(targets, values):
    """A float target that has no value gets NaN, since what its memory held before might be right."""
    for target, value in zip(targets, [*values, *[None] * len(targets)], strict=False):
        if target is None or not target.numel():
            continue
        known = isinstance(value, torch.Tensor) and value.shape == target.shape
        if 0 in target.stride():
            once = tuple(slice(None if step else 1) for step in target.stride())
            target, value = target[once], value[once] if known else None
        if known and value.data_ptr() != target.data_ptr():
            target.copy_(value)
        elif not known and (target.is_floating_point() or target.is_complex()):
            target.fill_(math.nan)


def _widen(x):
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


@contextlib.contextmanager
def _inside_operator():
    _thread.inside = True
    _library.standin_set_in_operator(1)
    try:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            yield
    finally:
        _thread.inside = False
        _library.standin_set_in_operator(0)


# ---- Graphs: the library calls back for each recorded operator, in order with its copies and NCCL calls

_recorded = {}


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def _replay(key):
    try:
        with _inside_operator(), torch.inference_mode():
            _recorded[key]()
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _record(stream, step):
    _recorded[id(step)] = step
    _library.standin_record(stream, _replay, ctypes.c_void_p(id(step)))


# ---- Operators


class _Kernel:
    def __init__(self, op):
        self.op, self.name = op, op._schema.name.removeprefix("aten::")
        arguments = list(enumerate(op._schema.arguments))
        updates_statistics = "batch_norm" in self.name and "backward" not in self.name  # unsaid in its schema
        self.writes = [
            (k, each.name)
            for k, each in arguments
            if (
                each.alias_info.is_write if each.alias_info else updates_statistics and "running" in each.name
            )
        ]
        self.tensors = [k for k, each in arguments if str(each.type) == "Tensor" and not each.kwarg_only]
        listed = self.name.startswith(_CPU_ONLY) and self.name != "linalg_vector_norm"  # a plain reduction
        self.cpu_only = torch.Tag.dynamic_output_shape in op.tags or listed
        self.random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in self.name
        self.function, self.drops = REFERENCES.get(op, op), op in DROPS
        self.wraps_numbers = self.name != "copy_" and torch._C._should_allow_numbers_as_tensors(self.name)
        # Taking the CUDA kernel's place costs CPU tensors nothing. But Python can wrap a number only for a
        # kernel that is still registered, so those that take numbers are met at the stop before it.
        self.key = "BackendSelect" if self.wraps_numbers else "CUDA"
        self.original = None if self.wraps_numbers else torch.library.get_kernel(op, "CUDA")

    def __call__(self, keys, *args, **kwargs):
        if getattr(_thread, "inside", False) or not keys.has(_Key.CUDA):
            return self.real(keys, args, kwargs)
        with _inside_operator():
            calls[self.name] += 1
            leaves = _leaves([*args, *kwargs.values()])
            device = next(x.device for x in leaves if isinstance(x, torch.Tensor) and x.is_cuda)
            inputs = _map(_on_host, (args, kwargs))
            generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
            seed = hash(tuple(generator.get_state().tolist())) if self.random else 0
            if self.drops and any(isinstance(x, float) and x for x in args):
                seed = generator.initial_seed(), generator.get_offset()
            if self.reads_results(args):
                torch.cuda.current_stream(device).synchronize()
                if self.random:
                    generator.set_offset(generator.get_offset() + 4)
                return self.on_cpu_alone(inputs, seed, device, self.written(args, kwargs))

            stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index))
            capturing = _library.standin_is_capturing(stream)
            # The values come first, since the host code may copy over an input.
            values = None if capturing else self.values(inputs, seed)
            result = self.real(keys, args, kwargs)
            made = [x if isinstance(x, torch.Tensor) and x.is_cuda else None for x in _leaves(result)]
            # A written tensor on the host too, since a copy to it may pass through a kernel.
            targets = _map(_on_host, [made, self.written(args, kwargs)])
            if capturing:
                seeds = itertools.count(seed) if self.random else itertools.repeat(seed)
                _record(stream, lambda: self.write(targets, self.values(inputs, next(seeds))))
            else:
                self.write(targets, values)
            return result

    def reads_results(self, args):
        """Whether the host code reads what a kernel wrote, as it does to turn a mask into indices."""
        if self.name not in ("index", "_index_put_impl_"):
            return self.cpu_only
        masked = any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
        fills = self.name != "index" and args[2].is_cpu and args[2].numel() == 1 and not any(args[3:4])
        return masked and not fills

    def numbers(self, args):
        """The positions of the tensor arguments that came as Python numbers."""
        return [k for k in self.tensors if not (args[k] is None or isinstance(args[k], torch.Tensor))]

    def written(self, args, kwargs):
        given = [args[k] if k < len(args) else kwargs.get(name) for k, name in self.writes]
        return [x for x in _leaves(given) if x is not None]

    def real(self, keys, args, kwargs):
        """Go on to torch's own kernel. A wrapped number arrives as a number, and must be wrapped again."""
        if self.op is _aten.pow.Scalar:  # it wraps its base on the device, which Python cannot be handed
            base = torch.full((), args[0], dtype=torch.result_type(*args), device=args[1].device)
            return base.pow(args[1])
        numbers = self.numbers(args)
        if not self.wraps_numbers:
            args = [torch.tensor(x, device="cpu") if k in numbers else x for k, x in enumerate(args)]
            return self.original.call_boxed(keys, *args, **kwargs)
        if not numbers:
            return self.op.redispatch(keys - _LAST_STOP, *args, **kwargs)
        key = (keys - _LAST_STOP).highestPriorityTypeId()
        if not _has_kernel(self.op.name(), key):
            key = _Key.CompositeExplicitAutogradNonFunctional
        return self.op._op_dk(key, *args, **kwargs)

    def on_cpu(self, inputs, seed):
        """The CPU's result, and copies of the written arguments with their new values."""
        written = {id(x) for x in self.written(*inputs)}
        args, kwargs = _map(lambda x: x.clone() if id(x) in written else x, inputs) if written else inputs
        # A wrapped number arrives as a number, which another overload may have to take.
        function = self.function
        if self.numbers(args) and not torch._C._should_allow_numbers_as_tensors(self.name):
            function = self.op.overloadpacket
        if self.drops:
            kwargs = kwargs | {"philox": seed or (0, 0)}
        if not self.random:
            return function(*args, **kwargs), self.written(args, kwargs)
        args, kwargs = _map(lambda _: None, (args, kwargs), torch.Generator)
        with _drawing, torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed % 2**63)
            return function(*args, **kwargs), self.written(args, kwargs)

    def values(self, inputs, seed):
        """Those of `on_cpu`, in float32 if need be, or the error that the CPU gave."""
        try:
            return self.on_cpu(inputs, seed)
        except Exception as error:
            with contextlib.suppress(Exception):
                return self.on_cpu(_map(_widen, inputs), seed)
            return error

    def write(self, targets, values):
        if isinstance(values, Exception):
            if self.name not in missing:
                missing.add(self.name)
                print(f"stand-in: no values for {self.op}: {str(values)[:120]}", file=sys.__stderr__)
            values = [], []
        for some, theirs in zip(targets, values, strict=True):
            _fill(some, _leaves(theirs))

    def on_cpu_alone(self, inputs, seed, device, written):
        result, new = self.on_cpu(inputs, seed)
        if not written:
            return _map(lambda value: _to_device(value, device), result)
        for target, value in zip(written, new, strict=True):
            _on_host(target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
        return None if result is None else written[0] if len(written) == 1 else tuple(written)


def _install(registry):
    composites = "aten::copy_", "aten::convolution", "aten::convolution_backward"
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or name.startswith(_UNTOUCHED) or _has_kernel(qualified, "BackendSelect"):
            continue
        if _has_kernel(qualified, "CUDA") or qualified in composites:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(_aten, packet), overload or "default")
            if not op.is_view:
                kernel = _Kernel(op)
                registry.impl(op, kernel, kernel.key, with_keyset=True)


def _disable_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False
    flags = torch.backends.cudnn.flags
    type(torch.backends.cudnn).flags = staticmethod(lambda **given: flags(**given | {"enabled": False}))


_registry = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
with warnings.catch_warnings(action="ignore"):  # of overriding kernels
    _install(_registry)
_disable_cudnn()
