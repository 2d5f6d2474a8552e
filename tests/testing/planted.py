"""Sound operators, and variants of them with one fault each."""

import ctypes
import enum
import math
from dataclasses import dataclass, make_dataclass
from typing import Literal

import torch

import dtorch_core as dt

S, R, P = dt.Shard, dt.Replicate(), dt.Partial()
SOUND, FAULTS = [], {}


def sound(cls):
    SOUND.append(cls)
    return cls


def fault(check, words):
    """The kit must report it under this check, with these words."""

    def plant(cls):
        FAULTS[cls] = check, words
        return cls

    return plant


@dataclass(frozen=True)
class Param(dt.OpParam):
    value: object = 2.0


class Planted(dt.Operator):
    op_type = "planted::operator"
    param_type = Param
    shapes = ((4, 6),)
    any_split = False

    def check_input(self):
        self.check_shapes()
        if len({x.dtype for x in self.inputs}) > 1:
            raise dt.InputError("the dtypes differ")

    def check_shapes(self):
        """The ranks must be those of `shapes`, and lengths that are equal there must be equal."""
        lengths = {}
        for x, shape in zip(self.inputs, self.shapes, strict=True):
            pairs = zip(shape, x.shape, strict=False)
            if x.ndim != len(shape) or any(lengths.setdefault(name, n) != n for name, n in pairs):
                raise dt.InputError(f"{x.shape} is not like {shape}")

    def output_shape(self):
        return self.inputs[0].shape

    def infer_output_meta(self):
        return [dt.TensorMeta.contiguous(self.output_shape(), self.inputs[0].dtype)]

    def table(self):
        return [([S(dim)], [S(dim)]) for dim in range(self.inputs[0].ndim)]

    def placement_signature(self):
        rules = dt.PlacementSignature.builder()
        for inputs, outputs in self.table():
            rules.add(inputs, outputs, any_split=self.any_split)
        return rules.finish()

    def compute(self, inputs, shard):
        return [self.kernel(*inputs, shard).clone(memory_format=torch.contiguous_format)]

    @classmethod
    def examples(cls):
        yield Param(), [torch.randn(shape) for shape in cls.shapes]


@sound
class Relu(Planted):
    any_split = True

    def kernel(self, x, shard):
        return x.relu()


@sound
class Softmax(Planted):
    def table(self):
        return [([S(0)], [S(0)])]

    def kernel(self, x, shard):
        return x.softmax(1)


@sound
class Linear(Planted):
    shapes = ((4, 6), (5, 6), (5,))

    def output_shape(self):
        return self.inputs[0].shape[0], self.inputs[1].shape[0]

    def table(self):
        return [([S(0), R, R], [S(0)]), ([R, S(0), S(0)], [S(1)]), ([S(1), S(1), P], [P])]

    def kernel(self, x, weight, bias, shard):
        return x @ weight.T + bias


@sound
class Mean(Planted):
    def output_shape(self):
        return self.inputs[0].shape[:1]

    def table(self):
        return [([S(0)], [S(0)]), ([S(1)], [P]), ([P], [P])]

    def kernel(self, x, shard):
        return x.sum(1) / self.inputs[0].shape[1]


@sound
class Amax(Mean):
    def check_input(self):
        self.check_shapes()
        if not self.inputs[0].shape[1]:
            raise dt.InputError("an empty dim has no maximum")

    def table(self):
        return [([S(1)], [dt.Partial("max")]), ([dt.Partial("max")], [dt.Partial("max")])]

    def kernel(self, x, shard):
        return x.amax(1) if x.shape[1] else x.new_full(x.shape[:1], -math.inf)


@sound
class AddPosition(Planted):
    any_split = True

    def kernel(self, x, shard):
        return x + shard.input_ranges[0][1].indices(x.device).to(x.dtype)


@sound
class Lookup(Planted):
    """Rows of a table, which may be split by rows: each device answers for those that it holds."""

    shapes = ((7, 3), (5,))

    def check_input(self):
        self.check_shapes()
        table, index = self.inputs
        if index.dtype not in (torch.int32, torch.int64) or not table.shape[0]:
            raise dt.InputError("expected rows, and int32 or int64 indices")

    def output_shape(self):
        return self.inputs[1].shape[0], self.inputs[0].shape[1]

    def table(self):
        return [([R, S(0)], [S(0)]), ([S(1), R], [S(1)]), ([S(0), R], [P])]

    def check_range(self, index):
        if ((index < 0) | (index >= self.inputs[0].shape[0])).any():
            raise IndexError("index out of range")

    def kernel(self, table, index, shard):
        self.check_range(index)
        local = index - shard.input_ranges[0][0].start
        held = (local >= 0) & (local < len(table))
        result = table.new_zeros(len(index), table.shape[1])
        result[held] = table[local[held]]
        return result

    @classmethod
    def examples(cls):
        yield Param(), [torch.randn(7, 3), torch.tensor([6, 0, 3, 3, 1])]


@sound
class GroupScale(Planted):
    """Each element of the second input scales a block of three of the first."""

    shapes = ((12,), (4,))

    def check_input(self):
        super().check_input()
        if self.inputs[0].shape[0] != 3 * self.inputs[1].shape[0]:
            raise dt.InputError("expected three elements for each scale")

    def table(self):
        return [([S(0, block=3), S(0)], [S(0, block=3)])]

    def kernel(self, x, scales, shard):
        return x * scales.repeat_interleave(3)


@sound
class Transpose(Planted):
    aliases = {0: 0}  # noqa: RUF012

    def infer_output_meta(self):
        (x,) = self.inputs
        return [dt.TensorMeta(x.shape[::-1], x.stride[::-1], x.dtype)]

    def table(self):
        ndim = self.inputs[0].ndim
        return [*(([S(dim)], [S(ndim - 1 - dim)]) for dim in range(ndim)), ([P], [P])]

    def check_input(self):
        if self.inputs[0].ndim > 2:
            raise dt.InputError("t takes at most 2 dims")

    def compute(self, inputs, shard):
        return [inputs[0].t()]

    @classmethod
    def to_torch(cls, param, inputs):
        return torch.ops.aten.t.default, inputs, {}


@sound
class DoubleInPlace(Planted):
    mutates = (0,)
    aliases = {0: 0}  # noqa: RUF012

    def infer_output_meta(self):
        return [self.inputs[0].meta]

    def table(self):
        return [*super().table(), ([P], [P])]

    def compute(self, inputs, shard):
        return [inputs[0].mul_(2)]


@sound
class Noise(Planted):
    random = True

    def kernel(self, x, shard):
        return x + torch.rand(x.shape, device=x.device).to(x.dtype)


@sound
class Positives(Planted):
    data_dependent = True

    def kernel(self, x, shard):
        return x[x > 0]


@sound
class Blank(Planted):
    def kernel(self, x, shard):
        return torch.full_like(x, float(shard.coordinate[0]))  # as arbitrary as uninitialised memory

    @classmethod
    def check_hints(cls, param):
        return dt.CheckHints(uninitialized=True)


@sound
class SoftmaxDecomposed(Softmax):
    def decompose(self, inputs):
        return dt.call(self.param, inputs[0].redistribute())


@sound
class Matmul(Planted):
    shapes = ((4, 6), (6, 5))

    def output_shape(self):
        return self.inputs[0].shape[0], self.inputs[1].shape[1]

    def placement_signature(self):
        return dt.PlacementSignature.builder().einsum("m k, k n -> m n", linear=[0, 1]).finish()

    def kernel(self, a, b, shard):
        return a @ b


@fault("placement", "output 0 differs")
class SoftmaxSplitOnItsOwnDim(Softmax):
    table = Planted.table


@fault("placement", "output 0 differs")
class PartialThroughRelu(Relu):
    def table(self):
        return [*super().table(), ([P], [P])]


@fault("placement", "output 0 differs")
class BiasOnEveryDevice(Linear):
    def table(self):
        return [([S(1), S(1), R], [P])]


@fault("placement", "output 0 differs")
class MeanOfEvenShardsOnly(Mean):
    def kernel(self, x, shard):
        mesh, placements = self.device_mesh, self.inputs[0].placements
        count = math.prod(n for n, p in zip(mesh.shape, placements, strict=True) if p.is_shard(1))
        return x.mean(1) / count if x.shape[1] else x.sum(1)


@fault("placement", "compute raised IndexError")
class CrashOnAnEmptyShard(Amax):
    def kernel(self, x, shard):
        return x.amax(1)


@fault("placement", "output 0 differs")
class ZeroForAnEmptyShard(Amax):
    def kernel(self, x, shard):
        return x.amax(1) if x.shape[1] else x.new_zeros(x.shape[:1])


@fault("placement", "output 0 differs")
class ShardLocalIndex(AddPosition):
    def kernel(self, x, shard):
        return x + torch.arange(x.shape[1], device=x.device).to(x.dtype)


@fault("placement", "output 0 differs")
class OneRangeAssumed(AddPosition):
    def kernel(self, x, shard):
        start = shard.input_ranges[0][1].start
        return x + torch.arange(start, start + x.shape[1], device=x.device).to(x.dtype)


@fault("placement", "differ")
class OneMeshDimAssumed(Linear):
    def table(self):
        return [([S(1), S(1), R], [P])]

    def kernel(self, x, weight, bias, shard):
        split = self.inputs[0].placements[0].is_shard(1)
        return x @ weight.T + (0 if split and shard.coordinate[0] else bias)


@fault("placement", "output 0 differs")
class TwoPartialsMultiplied(Matmul):
    def placement_signature(self):
        return dt.PlacementSignature.builder().einsum("m k, k n -> m n", linear=[(0, 1)]).finish()


@fault("placement", "output 0 differs")
class WrongKindOfPartial(Mean):
    def table(self):
        return [([dt.Partial("max")], [dt.Partial("max")])]


@fault("placement", "their values differ")
class ReplicasDisagree(Mean):
    def table(self):
        return [([S(1)], [R])]


@fault("placement", "but the row says")
class WrongOutputDim(Relu):
    shapes = ((6, 6),)

    def table(self):
        return [([S(0)], [S(1)])]


@fault("placement", "no device refuses")
class BadIndexMasked(Lookup):
    def check_range(self, index):
        if not any(p.is_shard(0) for p in self.inputs[0].placements):
            super().check_range(index)


@fault("meta", "inferred stride")
class WrongStride(Relu):
    def compute(self, inputs, shard):
        return [inputs[0].relu()]


@fault("meta", "inferred dtype")
class WrongDtype(Relu):
    def infer_output_meta(self):
        return [dt.TensorMeta.contiguous(self.inputs[0].shape, torch.float32)]


@fault("meta", "inferred shape")
class WrongShapeAtLengthOne(Relu):
    def kernel(self, x, shard):
        return x.relu().squeeze(0) if self.inputs[0].shape[0] == 1 else x.relu()


@fault("meta", "gave 2 outputs")
class WrongCount(Relu):
    def compute(self, inputs, shard):
        return super().compute(inputs, shard) * 2


@fault("meta", "`aliases` omits it")
class UndeclaredView(Transpose):
    aliases = {}  # noqa: RUF012


@fault("meta", "is a copy")
class CopyDeclaredAsView(Transpose):
    def compute(self, inputs, shard):
        x = inputs[0].t()
        return [x.clone() if x.t().is_contiguous() else x]


@fault("meta", "check_input must refuse")
class MixedDtypesRefusedLate(Matmul):
    check_input = Planted.check_shapes


class BoundTanh(Planted):
    def check_input(self):
        pass

    def infer_output_meta(self):
        (x,) = self.inputs
        return [dt.TensorMeta.of(torch.empty_strided(x.shape, x.stride, dtype=x.dtype).tanh())]

    def compute(self, inputs, shard):
        return [inputs[0].tanh()]

    @classmethod
    def to_torch(cls, param, inputs):
        return torch.ops.aten.tanh.default, inputs, {}


sound(BoundTanh)


@fault("torch", "against aten.tanh.default")
class ApproximatesTorch(BoundTanh):
    def compute(self, inputs, shard):
        return [inputs[0].tanh().mul_(1.001)]


@fault("torch", "takes this call, but inference raised")
class RefusesWhatTorchTakes(BoundTanh):
    def check_input(self):
        if not self.inputs[0].meta.numel:
            raise dt.InputError("empty")


@fault("torch", "refuses with")
class TakesWhatTorchRefuses(Matmul):
    check_input = Planted.check_shapes

    def kernel(self, a, b, shard):
        return a @ b.to(a.dtype)

    @classmethod
    def to_torch(cls, param, inputs):
        return torch.ops.aten.mm.default, inputs, {}


@fault("decomposition", "differs")
class WrongDecomposition(Softmax):
    def decompose(self, inputs):
        return inputs[0].redistribute()


@fault("contract", "wrote to input 0")
class HiddenWrite(Relu):
    def kernel(self, x, shard):
        return x.relu_()


@fault("kernel", "the output of specialize")
class WrongShortcut(Relu):
    def specialize(self, shard):
        return torch.abs


@fault("contract", "drew random numbers")
class HiddenRandomness(Noise):
    random = False


@fault("contract", "hashing the param")
class UnhashableParam(Relu):
    @classmethod
    def examples(cls):
        yield Param([2.0]), [torch.randn(4, 6)]


@fault("contract", "pickling the param")
class UnpicklableParam(Relu):
    @classmethod
    def examples(cls):
        yield Param(lambda: 2.0), [torch.randn(4, 6)]


@fault("contract", "cost must be")
class NegativeCost(Relu):
    def cost(self):
        return dt.Cost(flops=-1, bytes=0)


@fault("contract", "assign info")
class OneStreamOnly(Relu):
    def infer_assign_info(self):
        return dt.OperatorAssignInfo(super().infer_assign_info().streams[:1])


@fault("contract", "example 0 is refused")
class RefusesItsExample(Relu):
    def check_input(self):
        raise dt.InputError("never")


@fault("coverage", "no examples")
class NoExamples(Relu):
    @classmethod
    def examples(cls):
        return ()


@fault("coverage", "no case reached")
class UnreachableRow(Relu):
    def table(self):
        return [*super().table(), ([S(0)], [P])]


@fault("coverage", "it refused")
class RefusesNearlyEverything(Relu):
    def check_input(self):
        if self.inputs[0].meta != dt.TensorMeta.contiguous((4, 6), torch.float32):
            raise dt.InputError("only the example will do")


# From here on, each fault is one that its single example does not show, and follows its sound twin.


class Mode(enum.Enum):
    COPY = "copy"
    FLIP = "flip"


class FlipsIf(Planted):
    """Copies its input, or for some values of its param flips the last dim, which must then be whole."""

    overlooks = False

    def table(self):
        return [([S(0)], [S(0)])] + [([S(1)], [S(1)])] * (self.overlooks or not self.flips(self.param.value))

    def kernel(self, x, shard):
        return x.flip(1) if self.flips(self.param.value) else x

    @classmethod
    def examples(cls):
        yield cls.param_type(), [torch.randn(4, 6)]


def plant_for_param(name, kind, default, flips):
    param_type = make_dataclass(f"{name}Param", [("value", kind, default)], bases=(dt.OpParam,), frozen=True)
    param_type.__module__, globals()[param_type.__name__] = __name__, param_type
    twin = sound(
        type(f"RightFor{name}", (FlipsIf,), {"param_type": param_type, "flips": staticmethod(flips)})
    )
    return fault("placement", "output 0 differs")(type(f"WrongFor{name}", (twin,), {"overlooks": True}))


WrongForBool = plant_for_param("Bool", bool, False, bool)
plant_for_param("Enum", Mode, Mode.COPY, lambda value: value is Mode.FLIP)
plant_for_param("Literal", Literal["copy", "flip"], "copy", lambda value: value == "flip")
plant_for_param("Zero", float, 1.0, lambda value: value == 0)
plant_for_param("Negative", float, 1.0, lambda value: value < 0)
plant_for_param("Large", float, 1.0, lambda value: value > 50)
plant_for_param("Optional", int | None, None, lambda value: value is not None)
plant_for_param("Tuple", tuple[int, ...], (0,), lambda value: len(value) > 1)


@dataclass(frozen=True)
class DimParam(dt.OpParam):
    dim: int


@sound
class Cumsum(Planted):
    param_type = DimParam

    def check_input(self):
        if not -self.inputs[0].ndim <= self.param.dim < self.inputs[0].ndim:
            raise dt.DimError("no such dim")

    def scanned(self):
        return self.param.dim % self.inputs[0].ndim

    def table(self):
        return [([S(dim)], [S(dim)]) for dim in range(self.inputs[0].ndim) if dim != self.scanned()]

    def kernel(self, x, shard):
        return x.cumsum(self.param.dim)

    @classmethod
    def examples(cls):
        yield DimParam(1), [torch.randn(4, 6)]


@fault("placement", "output 0 differs")
class WrongForAnotherDim(Cumsum):
    def scanned(self):
        return self.inputs[0].ndim - 1


@fault("placement", "output 0 differs")
class WrongForANegativeDim(Cumsum):
    def scanned(self):
        return self.param.dim


@sound
class FlipLast(Planted):
    def check_input(self):
        if not self.inputs[0].ndim:
            raise dt.InputError("it needs a dim")

    def table(self):
        return super().table()[:-1]

    def kernel(self, x, shard):
        return x.flip(-1)


@fault("placement", "output 0 differs")
class WrongForALowerRank(FlipLast):
    def table(self):
        return [([S(0)], [S(0)])]


@fault("placement", "output 0 differs")
class WrongForAHigherRank(FlipLast):
    def table(self):
        return [
            ([S(dim)], [S(dim)])
            for dim in range(self.inputs[0].ndim)
            if dim != min(1, self.inputs[0].ndim - 1)
        ]


@sound
class Tiled(Planted):
    """Doubles its input, 128 rows at a time."""

    def tiles(self, x):
        return x.split(128)

    def kernel(self, x, shard):
        return torch.cat(self.tiles(x)) * 2


@fault("placement", "output 0 differs")
class WrongPast128Rows(Tiled):
    def tiles(self, x):
        return x.split(128)[::-1]


@sound
class Variance(Mean):
    def table(self):
        return [([S(0)], [S(0)])]

    def kernel(self, x, shard):
        return (x.double() - x.double().mean(1, keepdim=True)).square().sum(1).to(x.dtype)


@fault("kernel", "the output of specialize")
class WrongForTinyValues(Variance):
    def specialize(self, shard):
        return lambda x: self.kernel(x, shard) + 1e-9


@fault("kernel", "the output of specialize")
class WrongForLargeValues(Relu):
    def specialize(self, shard):
        return lambda x: self.compute([torch.where(x.isfinite(), x.clamp(max=1000), x)], shard)[0]


@sound
class Cube(Planted):
    def kernel(self, x, shard):
        return x**3

    def backward(self, grads, inputs, outputs):
        return [3 * inputs[0] ** 2 * grads[0]]


@sound
class OpaqueCube(Cube):
    """Autograd cannot see through its kernel, which leaves finite differences."""

    def kernel(self, x, shard):
        return x.detach() ** 3


@fault("gradient", "the gradient of input 0 is wrong")
class WrongBackward(Cube):
    def backward(self, grads, inputs, outputs):
        return [3.03 * inputs[0] ** 2 * grads[0]]


@fault("gradient", "finite differences")
class WrongBackwardOfAnOpaqueKernel(OpaqueCube):
    backward = WrongBackward.backward


@fault("gradient", "backward raised")
class BackwardRaises(Cube):
    def backward(self, grads, inputs, outputs):
        return [grads[1]]


@fault("gradient", "against one device")
class BackwardWrongOnARow(Cube):
    def backward(self, grads, inputs, outputs):
        sharded = isinstance(inputs[0], dt.Tensor) and inputs[0].placements[0].is_shard(1)
        return [grad * (1 + sharded) for grad in super().backward(grads, inputs, outputs)]


@sound
class ShardedNoise(Noise):
    def draw_sharded(self, inputs):
        (x,) = inputs
        return x + self.noise(x).to(x.dtype)

    def noise(self, x):
        return dt.distribute_tensor(torch.rand(x.shape), x.device_mesh)

    @classmethod
    def examples(cls):
        yield Param(), [torch.zeros(4, 6)]


@fault("draws", "another distribution")
class DrawsAnotherDistribution(ShardedNoise):
    def noise(self, x):
        return super().noise(x).square()


@fault("draws", "repeat each other")
class DrawsTheSameInEachCall(ShardedNoise):
    def noise(self, x):
        return dt.distribute_tensor(torch.rand(x.shape, generator=torch.Generator()), x.device_mesh)


@sound
class Lowered(Planted):
    traceable = True

    def kernel(self, x, shard):
        return x * 2


@fault("replay", "of a replay differs")
class LoweredWithoutItsRawCopy(Lowered):
    """It copies through pointers, as a C kernel would, which the recorded torch calls leave out."""

    def kernel(self, x, shard):
        doubled = (x * 2).contiguous()
        result = torch.zeros_like(doubled)
        ctypes.memmove(result.data_ptr(), doubled.data_ptr(), doubled.nbytes)
        return result


@fault("replay", "of a replay differs")
class KeepsStateBetweenCalls(Planted):
    def kernel(self, x, shard):
        return vars(self).setdefault(f"first {shard.coordinate}", x * 2)


@fault("placement", "output 0 differs")
class NaNWhereAPendingSumMeetsAnInfinity(Mean):
    def kernel(self, x, shard):
        y = super().kernel(x, shard)
        return y + 0 * y.sum() if self.outputs[0].placements[0].is_partial() else y


@sound
class Twentieth(Planted):
    def kernel(self, x, shard):
        return torch.full_like(x, 0.05)

    @classmethod
    def examples(cls):
        yield Param(), [torch.randn(4, 6).bfloat16()]


@fault("placement", "it is 0.0, expected 0.05")
class ZerosInBFloat16(Twentieth):
    def kernel(self, x, shard):
        return super().kernel(x, shard) * (x.dtype != torch.bfloat16 or x.shape == self.inputs[0].shape)


@sound
class KeepsItsIndices(Lookup):
    @classmethod
    def check_hints(cls, param):
        return dt.CheckHints(keep_values=[1])


@fault("meta", "compute raised KeyError")
class CrashBehindKeptValues(KeepsItsIndices):
    def kernel(self, table, index, shard):
        return super().kernel(table, index, shard) * {torch.float32: 1}[table.dtype]


@sound
class RefusesNegatives(Planted):
    def kernel(self, x, shard):
        if (x < -1000).any():
            raise dt.InputError("it takes no values below -1000")
        return x


@fault("meta", "to refuse values, raise dt.InputError")
class RaisesOnSomeValues(Planted):
    def kernel(self, x, shard):
        return x + 0 * int(x.sum())
