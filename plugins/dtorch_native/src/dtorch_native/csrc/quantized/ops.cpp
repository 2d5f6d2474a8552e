// The operator torch.ops.dtorch_native.quantized_linear. It checks its arguments and hands raw pointers to
// the kernel.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include "product.h"

namespace dtorch::quantized {

// torch's own threads, reached through its library so that this one needs no OpenMP.
static void parallel(int64_t count, int64_t grain, Body body, void* context) {
    TORCH_CHECK(torch_parallel_for(0, count, grain, body, context) == 0,
                "quantized_linear ran out of memory");
}

static Pointer floats(const at::Tensor& x) {
    if (!x.defined())
        return {};
    const auto dtype = x.scalar_type();
    TORCH_CHECK(x.is_cpu() && (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf),
                "quantized_linear takes float32, bfloat16 and float16 on the CPU, not ", dtype);
    const Type type = dtype == at::kFloat  ? Type::float32
                      : dtype == at::kHalf ? Type::float16
                                           : Type::bfloat16;
    return {const_cast<void*>(x.const_data_ptr()), type};
}

// It is boxed, which is how the runner calls it, and is quicker to compile.
static void quantized_linear(const c10::OperatorHandle&, torch::jit::Stack* stack) {
    const auto argument = [&](int index) {
        const c10::IValue& value = torch::jit::peek(*stack, index, 5);
        return value.isNone() ? at::Tensor() : value.toTensor().contiguous();
    };
    const at::Tensor x = argument(0), codes = argument(1), scales = argument(2), bias = argument(3);
    TORCH_CHECK(x.dim() && codes.dim() == 2 && scales.dim() == 2 && codes.is_cpu() &&
                    (codes.scalar_type() == at::kChar || codes.scalar_type() == at::kByte),
                "quantized_linear needs x [..., K], int8 or uint8 codes [N, B] and scales [N, G]");
    const int64_t depth = x.size(-1), columns = codes.size(0), per_row = scales.size(1);
    const int bits = codes.scalar_type() == at::kChar ? 8 : 4;
    TORCH_CHECK(depth && per_row && depth % (per_row * group) == 0 && codes.size(1) * 8 == depth * bits &&
                    scales.size(0) == columns && (!bias.defined() || bias.sizes().equals({columns})),
                "quantized_linear needs shapes that fit each other, and groups that are multiples of 32");
    c10::DimVector shape(x.sizes());
    shape.back() = columns;
    at::Tensor out(at::detail::empty_cpu(shape, x.scalar_type()));
    if (out.numel()) {
        const auto* bytes = static_cast<const int8_t*>(codes.const_data_ptr());
        const Product p{x.numel() / depth, depth,          columns,      per_row,     bytes,
                        floats(x),         floats(scales), floats(bias), floats(out), stack->back().toBool()};
        bits == 8 ? multiply<8>(p, parallel) : multiply<4>(p, parallel);
    }
    torch::jit::drop(*stack, 4);
    stack->back() = std::move(out);
}

TORCH_LIBRARY_FRAGMENT(dtorch_native, library) {
    library.def(
        "quantized_linear(Tensor x, Tensor codes, Tensor scales, Tensor? bias, bool exact=False) -> Tensor");
    auto kernel = torch::CppFunction::makeFromBoxedFunction<&quantized_linear>();
    library.impl("quantized_linear", torch::dispatch(c10::DispatchKey::CPU, std::move(kernel)));
}

} // namespace dtorch::quantized
