"""Sound operators, and variants of them with one fault each."""

import math
from dataclasses import dataclass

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
        if len({x.dtype for x in self.inputs}) > 1:
            raise dt.InputError("the dtypes differ")

    def output_shape(self):
        return self.inputs[0].shape

    def infer_output_meta(self):
        return [dt.TensorMeta.contiguous(self.output_shape(), self.inputs[0].dtype)]

    def table(self):
        return [([S(0)], [S(0)]), ([S(1)], [S(1)])]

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

    def check_input(self):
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
        return [([S(0)], [S(1)]), ([S(1)], [S(0)]), ([P], [P])]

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
    def check_input(self):
        pass


class BoundTanh(Planted):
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
    def check_input(self):
        pass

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


@fault("contract", "the output of specialize")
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
