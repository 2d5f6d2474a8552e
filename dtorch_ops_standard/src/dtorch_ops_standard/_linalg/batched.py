"""Linear algebra, FFTs and other operators that need some dims whole, and treat the rest as a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

import dtorch_core as dt
from dtorch_ops_standard._common.base import (
    Example,
    InferredOnMeta,
    Shards,
    TorchCall,
    as_input_errors,
    aten,
    overloads,
)
from dtorch_ops_standard._common.shapes import formatted_meta, is_inexact, wrap_dim
from dtorch_ops_standard._compat import OpOverload

# How many trailing dims of each input are not the batch.
_MATRIX_RANKS = {
    **dict.fromkeys(["_linalg_det", "_linalg_slogdet", "_linalg_eigh", "_linalg_svd", "linalg_qr"], (2,)),
    **dict.fromkeys(["linalg_cholesky_ex", "linalg_inv_ex", "linalg_lu", "linalg_lu_factor_ex"], (2,)),
    **dict.fromkeys(["_linalg_solve_ex", "cholesky_solve", "linalg_solve_triangular"], (2, 2)),
    "linalg_householder_product": (2, 1),
    "linalg_lu_solve": (2, 1, 2),
}

# These factor the transpose of a contiguous matrix, and their gradients ask again whether it was one.
_ASK_CONTIGUOUS = ("_linalg_det", "_linalg_slogdet", "_linalg_solve_ex")


class _Batched(InferredOnMeta):
    """A family that can be sharded only along batch dims."""

    def batch_dims(self) -> Iterator[tuple[Sequence[int], int]]:
        """Each batch dim's place in every input, and in the outputs."""
        raise NotImplementedError

    def placement_signature(self) -> dt.PlacementSignature:
        rules = dt.PlacementSignature.builder()
        for dims, at in self.batch_dims():
            if len({x.shape[dim] for x, dim in zip(self.inputs, dims, strict=True)}) == 1:
                # A result that the call did not ask for is an empty vector.
                results = [dt.Replicate() if y.shape == (0,) else dt.Shard(at) for y in self._metas]
                rules.add([dt.Shard(dim) for dim in dims], results, any_split=True)
        return rules.finish()


class Linalg(_Batched):
    """Factorisations, solvers and the other `torch.linalg` overloads on batches of matrices."""

    op_type = "standard::linalg"
    torch_ops = overloads(" ".join(_MATRIX_RANKS))

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """Torch's meta kernels are not to be trusted on empty matrices."""
        return not any(0 in getattr(value, "shape", ()) for value in arguments.values())

    def check_input(self) -> None:
        self.probe()

    @cached_property
    def _metas(self) -> list[dt.TensorMeta]:
        metas = self.on_meta()
        if self.op_name == "_linalg_svd" and self.device_mesh.device_type == "cpu" and metas[2].ndim > 1:
            ndim = metas[2].ndim  # the meta kernel lays Vh out as CUDA does
            order = [*range(ndim - 2), ndim - 1, ndim - 2]
            metas[2] = dt.TensorMeta.dense(metas[2].shape, metas[2].dtype, order)
        return metas

    def batch_dims(self) -> Iterator[tuple[Sequence[int], int]]:
        counts = {x.ndim - rank for x, rank in zip(self.inputs, _MATRIX_RANKS[self.op_name], strict=True)}
        for dim in range(counts.pop() if len(counts) == 1 else 0):
            yield [dim] * len(self.inputs), dim

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        matrix, whole = inputs[0], self.inputs[0]
        if self.op_name in _ASK_CONTIGUOUS and whole.meta.has_order(range(whole.ndim)):
            matrix = matrix.contiguous()
        elif self.op_name in _ASK_CONTIGUOUS and matrix.is_contiguous():
            matrix = matrix.mT.contiguous().mT
        return super().compute([matrix, *inputs[1:]], shard)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        square, sides = torch.randn(5, 3, 3) / 4 + 3 * torch.eye(3), torch.randn(5, 3, 2)
        for op in cls.torch_ops:
            if _MATRIX_RANKS[op.__name__.split(".")[0]] == (2,):
                yield cls.example(op, square @ square.mT)
        yield cls.example(aten._linalg_svd.default, sides, False, False)
        yield cls.example(aten._linalg_solve_ex.default, square, sides)
        yield cls.example(aten.cholesky_solve.default, sides, square)
        yield cls.example(aten.linalg_solve_triangular.default, square, sides, upper=True)
        yield cls.example(aten.linalg_householder_product.default, *torch.geqrf(sides))
        yield cls.example(aten.linalg_lu_solve.default, *torch.linalg.lu_factor(square), sides)

    @classmethod
    def check_hints(cls, param: TorchCall) -> dt.CheckHints:
        """The matrices must stay well conditioned, and the pivots valid."""
        return dt.CheckHints(keep_values=range(len(_MATRIX_RANKS[param.op.split(".")[1]])))


class Fourier(_Batched):
    """The FFT overloads, sharded along the dims that they do not transform."""

    op_type = "standard::fourier"
    torch_ops = overloads("_fft_r2c _fft_c2r _fft_c2c")

    def check_input(self) -> None:
        x = self.inputs[0]
        self._dims = dims = self.options["dim"]
        if not dims or len(set(dims) & set(range(x.ndim))) != len(dims):
            raise dt.InputError(f"{self.op_name}: {dims} are not distinct dims of {x.shape}, counted from 0")
        if self.options["normalization"] not in range(3):
            raise dt.InputError(f"{self.op_name}: normalization must be 0, 1 or 2")
        real = x.dtype.to_real() if is_inexact(x.dtype) else None
        known = real in (torch.float32, torch.float64) or (
            real == torch.float16 and self.device_mesh.device_type != "cpu"
        )
        if not known or x.dtype.is_complex == (self.op_name == "_fft_r2c") or not x.meta.numel:
            raise dt.InputError(
                f"{self.op_name} cannot transform a {x.dtype} tensor of shape {list(x.shape)}"
            )
        length = self.options.get("last_dim_size")
        if length is not None and (length < 1 or x.shape[self._dims[-1]] not in (length, length // 2 + 1)):
            raise dt.InputError(
                f"{x.shape[self._dims[-1]]} frequencies do not make a signal of length {length}"
            )

    def infer_output_meta(self) -> Sequence[dt.TensorMeta]:
        """On the CPU the meta kernels order the result's dims otherwise than the real ones, so ask those."""
        (x,), (meta,) = self.inputs, self._metas
        if self.device_mesh.device_type != "cpu":
            return [meta]
        shape = [min(length, 2) for length in x.shape]
        dense = dt.TensorMeta.dense(shape, x.dtype, x.meta.dim_order)
        stride = [step if own else 0 for step, own in zip(dense.stride, x.stride, strict=True)]
        tiny = torch.zeros(dense.numel, dtype=x.dtype, device="cpu").as_strided(shape, stride)
        length = self.options.get("last_dim_size")
        result = self.rerun([tiny], **({"last_dim_size": min(length, 2)} if length else {}))
        order = dt.TensorMeta.of(result).dim_order
        return [dt.TensorMeta.dense(meta.shape, meta.dtype, order)]

    @classmethod
    def check_hints(cls, param: dt.OpParam) -> dt.CheckHints:
        return dt.CheckHints(trusts_arguments=True)

    def batch_dims(self) -> Iterator[tuple[Sequence[int], int]]:
        return (([dim], dim) for dim in range(self.inputs[0].ndim) if dim not in self._dims)

    @classmethod
    def examples(cls) -> Iterator[Example]:
        signal = torch.randn(3, 4, 6, dtype=torch.complex64)
        yield cls.example(aten._fft_r2c.default, torch.randn(3, 4, 6), [2], 0, True)
        yield cls.example(aten._fft_c2c.default, signal, [0, 2], 1, False)
        yield cls.example(aten._fft_c2r.default, signal, [1], 2, 6)
        yield cls.example(aten._fft_c2r.default, signal.permute(2, 1, 0), [1], 2, 6)
        yield cls.example(aten._fft_r2c.default, torch.randn(3, 4, 6), [0, 1], 0, True)


class Structured(_Batched):
    """Diagonals, sliding windows, cross products and `renorm`, on the dims that they leave alone."""

    op_type = "standard::structured"
    torch_ops = overloads("diag_embed diagonal_scatter diagonal_backward unfold_backward linalg_cross renorm")

    @classmethod
    def takes(cls, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
        """A window's values must have its very shape. Whether others broadcast is for the kernel to say."""
        given = [arguments[name] for name in ("src", "grad_output", "grad_in") if name in arguments]
        if not given:
            return True
        with as_input_errors():
            shape = arguments["input_sizes"] if "input_sizes" in arguments else arguments["self"].shape
            whole = torch.empty(shape, device="meta")
            if "step" in arguments:
                window = whole.unfold(arguments["dim"], arguments["size"], arguments["step"])
            else:
                window = whole.diagonal(arguments["offset"], arguments["dim1"], arguments["dim2"])
        return bool(given[0].shape == window.shape)

    def check_input(self) -> None:
        if self.op_name == "renorm":
            self.probe()
        elif self.op_name == "linalg_cross":
            dim = wrap_dim(self.options["dim"], self.inputs[0].ndim)
            self.probe([[n if k == dim else 1 for k, n in enumerate(x.shape)] for x in self.inputs])

    @cached_property
    def _metas(self) -> list[dt.TensorMeta]:
        (meta,), first = self.on_meta(), self.inputs[0]
        if self.op_name == "diagonal_scatter":
            return [formatted_meta(first, first.dtype, None) if first.meta.overlaps else first.meta]
        return [dt.TensorMeta.contiguous(meta.shape, meta.dtype)]

    def batch_dims(self) -> Iterator[tuple[Sequence[int], int]]:
        ndim, options = self._metas[0].ndim, self.options
        named = [wrap_dim(options[name], ndim) for name in ("dim", "dim1", "dim2") if name in options]
        others = [dim for dim in range(ndim) if (dim in named) == (self.op_name == "renorm")]
        for at, dim in enumerate(others):
            if "dim" in options:
                yield [dim] * len(self.inputs), dim
            else:  # the last input is the diagonal
                yield [dim, at][-len(self.inputs) :], dim

    def compute(self, inputs: Shards, shard: dt.ShardInfo) -> Shards:
        sizes = {"input_sizes": shard.output_shapes[0]} if "input_sizes" in self.options else {}
        return [self.rerun(inputs, **sizes)]

    @classmethod
    def examples(cls) -> Iterator[Example]:
        yield cls.example(aten.diag_embed.default, torch.randn(3, 4, 6), 1, 0, 2)
        yield cls.example(aten.diagonal_scatter.default, torch.randn(4, 3, 6), torch.randn(3, 4), 0, 0, 2)
        yield cls.example(aten.diagonal_backward.default, torch.randn(3, 4), [4, 3, 6], 0, 0, 2)
        yield cls.example(aten.unfold_backward.default, torch.randn(4, 3, 2), [4, 6], 1, 2, 2)
        yield cls.example(aten.linalg_cross.default, torch.randn(4, 3, 6), torch.randn(4, 3, 6), dim=1)
        yield cls.example(aten.renorm.default, torch.randn(3, 4, 6), 2, 1, 1.5)
