from dataclasses import dataclass
import torch, dtorch_core as dt

@dataclass(frozen=True)
class SoftcapParam(dt.OpParam):
    cap: float

class Softcap(dt.Operator):
    op_type = "acme::softcap"
    param_type = SoftcapParam

    def infer_output_meta(self):
        (x,) = self.inputs
        return [dt.TensorMeta.contiguous(x.shape, x.dtype)]

    def placement_signature(self):
        rules = dt.PlacementSignature.builder()
        for dim in range(self.inputs[0].ndim):
            rules.add(inputs=[dt.Shard(dim)], outputs=[dt.Shard(dim)])
        return rules.finish()

    def compute(self, inputs, shard):                 # ShardInfo: this device's coordinate, index ranges, local shapes
        return [(torch.tanh(inputs[0] / self.param.cap) * self.param.cap).contiguous()]

    @classmethod
    def examples(cls):                                # seeds for the conformance kit, which varies them
        yield SoftcapParam(cap=3.0), [torch.randn(4, 6)]

@dt.hookimpl
def dtorch_operators():
    return [Softcap]

# y = dt.call(SoftcapParam(cap=30.0), x)
