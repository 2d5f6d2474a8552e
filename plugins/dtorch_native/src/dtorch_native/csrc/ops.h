// The operators torch.ops.dtorch_native.*. They check their arguments and hand raw pointers to the vector
// kernels. They are boxed, which is how the runner calls them, and is quicker to compile.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <Python.h>
#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include <atomic>
#include <cmath>
#include <cstring>

#include "kernels/api.h"

namespace dtorch::ops {

using at::Tensor;
using c10::IValue;
using Dims = c10::SmallVector<int64_t, 8>;

inline std::atomic<const kernels::KernelTable*> table;

inline const kernels::KernelTable& vector_kernels() {
    const kernels::KernelTable* loaded = table.load(std::memory_order_acquire);
    TORCH_CHECK(loaded, "dtorch_native's kernels are not loaded: call dtorch_native.available() first");
    return *loaded;
}

// torch's own threads, reached through its library so that this one needs no OpenMP.
inline void parallel(int64_t count, int64_t grain, kernels::Body body, void* context) {
    TORCH_CHECK(torch_parallel_for(0, count, grain, body, context) == 0, "dtorch_native ran out of memory");
}

inline std::string describe(const Tensor& x) {
    return x.defined() ? c10::str(x.scalar_type(), " ", x.sizes()) : std::string("None");
}

[[noreturn]] inline void bad_arguments(const char* op, const char* wanted,
                                       std::initializer_list<Tensor> given) {
    std::string message = std::string("dtorch_native::") + op + " needs " + wanted + ", not ";
    for (const Tensor& x : given)
        message += (&x == given.begin() ? "" : ", ") + describe(x);
    TORCH_CHECK(false, message);
}

// An argument that is a tensor or None, which gives an undefined tensor.
inline const Tensor& tensor(const IValue& value) {
    static const Tensor none;
    return value.isNone() ? none : value.toTensor();
}

inline kernels::Type float_type(const char* op, c10::ScalarType dtype) {
    TORCH_CHECK(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf, "dtorch_native::", op,
                " takes float32, bfloat16 and float16, not ", dtype);
    using kernels::Type;
    return dtype == at::kFloat ? Type::float32 : dtype == at::kBFloat16 ? Type::bfloat16 : Type::float16;
}

inline void* address(const char* op, const Tensor& x) {
    if (!x.defined() || (x.is_cpu() && x.numel() == 0))
        return nullptr;
    if (!x.is_cpu() || !x.has_storage() || !x.storage().data())
        bad_arguments(op, "tensors with data on the CPU", {x});
    return const_cast<void*>(x.const_data_ptr());
}

inline kernels::Pointer floats(const char* op, const Tensor& x) {
    return x.defined() ? kernels::Pointer{address(op, x), float_type(op, x.scalar_type())}
                       : kernels::Pointer{};
}

// The stride of x along a dim of `shape` once it is broadcast to that, or -1 if it cannot be.
inline int64_t broadcast_stride(const Tensor& x, c10::IntArrayRef shape, int64_t dim) {
    const auto sizes = x.sizes();
    const int64_t own = dim + static_cast<int64_t>(sizes.size()) - static_cast<int64_t>(shape.size());
    if (sizes.size() > shape.size())
        return -1;
    return own < 0 || sizes[own] == 1 ? 0 : sizes[own] == shape[dim] ? x.strides()[own] : -1;
}

// The dims of a result from outermost to innermost: those given, or as near to x's as `last_inside` allows.
inline Dims dim_order(const char* op, const IValue& given, const Tensor& x, bool last_inside) {
    const int64_t dims = x.dim();
    const auto strides = x.strides();
    TORCH_CHECK(dims <= kernels::max_dims, "dtorch_native::", op, " takes at most 64 dims");
    Dims order;
    if (given.isNone()) {
        for (int64_t dim = 0; dim < dims; dim++) {
            order.push_back(dim);
            const bool stays = last_inside && dim == dims - 1;
            for (int64_t at = dim; !stays && at > 0 && strides[order[at - 1]] < strides[dim]; at--)
                std::swap(order[at - 1], order[at]);
        }
        return order;
    }
    uint64_t seen = 0;
    for (const IValue& item : given.toListRef()) {
        const int64_t dim = item.toInt();
        TORCH_CHECK(dim >= 0 && dim < dims && !(seen >> dim & 1), "dtorch_native::", op,
                    " needs `order` to list each dim once");
        seen |= uint64_t{1} << dim;
        order.push_back(dim);
    }
    TORCH_CHECK(static_cast<int64_t>(order.size()) == dims && (!last_inside || order.back() == dims - 1),
                "dtorch_native::", op, " needs `order` to list each dim once, with the dim of a row last");
    return order;
}

inline Tensor allocate(c10::IntArrayRef shape, c10::ScalarType dtype, const Dims& order) {
    int64_t strides[kernels::max_dims];
    uint64_t stride = 1; // torch refuses a size that overflows
    for (size_t at = order.size(); at-- > 0; stride *= std::max<int64_t>(shape[order[at]], 1))
        strides[order[at]] = stride;
    return Tensor(at::detail::empty_strided_cpu(shape, {strides, shape.size()}, dtype));
}

// The one stride that steps through all dims of x but the last, or -1 if there is none.
inline int64_t row_stride(const Tensor& x) {
    const auto sizes = x.sizes(), strides = x.strides();
    int64_t stride = 0, rows = 1;
    for (int64_t dim = x.dim() - 2; dim >= 0; rows *= sizes[dim--]) {
        if (sizes[dim] > 1 && rows == 1)
            stride = strides[dim];
        else if (sizes[dim] > 1 && strides[dim] != stride * rows)
            return -1;
    }
    return stride;
}

// x @ weight + bias, where the weight's dim `inner` is the one that is summed.
inline Tensor matmul(const char* op, const Tensor& x, const Tensor& weight, int inner, const Tensor& bias) {
    if (x.dim() < 1 || weight.dim() != 2 || x.sizes().back() != weight.sizes()[inner] ||
        (bias.defined() && (bias.dim() != 1 || bias.sizes()[0] != weight.sizes()[1 - inner])))
        bad_arguments(
            op, inner ? "x [..., K], weight [N, K] and bias [N]" : "x [..., K], weight [K, N] and bias [N]",
            {x, weight, bias});
    const int64_t stride = row_stride(x);
    if (stride < 0 && x.numel())
        return matmul(op, x.contiguous(), weight, inner, bias);
    if (weight.strides()[0] != 1 && weight.strides()[1] != 1 && !weight.is_contiguous())
        return matmul(op, x, weight.contiguous(), inner, bias);
    kernels::Matmul p{};
    p.depth = weight.sizes()[inner], p.columns = weight.sizes()[1 - inner];
    p.x = {floats(op, x), stride, x.strides().back()};
    p.weight = {floats(op, weight), p.depth > 1 ? weight.strides()[inner] : 1, weight.strides()[1 - inner]};
    p.bias = floats(op, bias), p.bias_stride = bias.defined() ? bias.strides()[0] : 0;
    Dims shape(x.sizes());
    shape.back() = p.columns;
    Tensor out(at::detail::empty_cpu(shape, x.scalar_type()));
    if (out.numel()) {
        p.rows = out.numel() / p.columns, p.out = floats(op, out);
        vector_kernels().matmul(p, parallel);
    }
    return out;
}

inline Tensor linear(const IValue* args) {
    return matmul("linear", tensor(args[0]), tensor(args[1]), 1, tensor(args[2]));
}

inline Tensor addmm(const IValue* args) {
    return matmul("addmm", tensor(args[1]), tensor(args[2]), 0, tensor(args[0]));
}

inline kernels::Heads heads(const Tensor& x) {
    const auto strides = x.strides();
    return {floats("attention", x), {strides[0], strides[1], strides[2], strides[3]}};
}

inline Tensor with_dense_rows(const Tensor& x) { return x.strides().back() == 1 ? x : x.contiguous(); }

inline Tensor attention(const IValue* args) {
    const char* op = "attention";
    const Tensor &q = tensor(args[0]), &given_k = tensor(args[1]), &given_v = tensor(args[2]);
    const Tensor& mask = tensor(args[3]);
    const auto qs = q.sizes(), ks = given_k.sizes(), vs = given_v.sizes();
    if (qs.size() != 4 || ks.size() != 4 || vs.size() != 4 || qs[0] != ks[0] || qs[3] != ks[3] ||
        ks.slice(0, 3) != vs.slice(0, 3) || (ks[1] ? qs[1] % ks[1] : qs[1]))
        bad_arguments(op, "q [B, H, L, D], k [B, G, S, D] and v [B, G, S, E], where G divides H",
                      {q, given_k, given_v});
    const Tensor k = with_dense_rows(given_k), v = with_dense_rows(given_v);
    kernels::Attention a{};
    a.batch = qs[0], a.heads = qs[1], a.queries = qs[2], a.depth = qs[3];
    a.kv_heads = ks[1], a.keys = ks[2], a.value_depth = vs[3];
    a.q = heads(q), a.k = heads(k), a.v = heads(v);
    if (mask.defined()) {
        const int64_t scores[] = {a.batch, a.heads, a.queries, a.keys};
        for (int dim = 0; dim < 4; dim++)
            if ((a.mask.strides[dim] = broadcast_stride(mask, scores, dim)) < 0)
                bad_arguments(op, "a mask that broadcasts to [B, H, L, S]", {q, k, mask});
        const bool boolean = mask.scalar_type() == at::kBool;
        a.mask.at = boolean ? kernels::Pointer{address(op, mask), kernels::Type::boolean} : floats(op, mask);
    }
    a.is_causal = args[4].toBool(), a.skip_masked = args[6].toBool();
    a.scale = args[5].isNone() ? 1 / std::sqrt(std::max<double>(a.depth, 1)) : args[5].toDouble();
    Tensor out = allocate({a.batch, a.heads, a.queries, a.value_depth}, q.scalar_type(),
                          dim_order(op, args[7], q, true));
    if (out.numel()) {
        a.out = heads(out);
        vector_kernels().attention(a, parallel);
    }
    return out;
}

inline Tensor paged_attention(const IValue* args) {
    const char* op = "paged_attention";
    const Tensor &q = tensor(args[0]), &given_k = tensor(args[1]), &given_v = tensor(args[2]);
    const Tensor &given_table = tensor(args[3]), &positions = tensor(args[4]);
    const auto qs = q.sizes(), ks = given_k.sizes(), vs = given_v.sizes();
    if (qs.size() != 4 || ks.size() != 4 || vs.size() != 4 || !ks[0] || !ks[1] || qs[0] % ks[0] ||
        qs[1] % ks[1] || qs[3] != ks[3] || ks.slice(0, 3) != vs.slice(0, 3))
        bad_arguments(op,
                      "q [B, H, L, D], k [N, G, S, D] and v [N, G, S, E], where N divides B and G divides H",
                      {q, given_k, given_v});
    for (const Tensor* x : {&given_table, &positions})
        if (x->dim() != 2 || x->scalar_type() != at::kLong || x->sizes()[0] != qs[0] ||
            (x == &positions && x->sizes()[1] != qs[2] && x->sizes()[1] != 1))
            bad_arguments(op, "an int64 table [B, P] and positions [B, L] or [B, 1]",
                          {q, given_table, positions});
    const Tensor k = with_dense_rows(given_k), v = with_dense_rows(given_v),
                 table = with_dense_rows(given_table);
    kernels::Attention a{};
    a.batch = qs[0], a.heads = qs[1], a.queries = qs[2], a.depth = qs[3];
    a.kv_heads = ks[1], a.value_depth = vs[3], a.scale = args[6].toDouble();
    a.q = heads(q), a.k = heads(k), a.v = heads(v);
    kernels::Pages& p = a.pages;
    p.size = args[5].toInt(), p.window = args[7].isNone() ? INT64_MAX / 2 : args[7].toInt();
    TORCH_CHECK(
        p.size > 0 && p.size % 16 == 0 && p.window > 0,
        "dtorch_native::paged_attention needs a `page` that is a multiple of 16, and a positive `window`");
    Tensor out = allocate({a.batch, a.heads, a.queries, a.value_depth}, q.scalar_type(), {0, 1, 2, 3});
    if (!out.numel())
        return out;
    p.table = static_cast<const int64_t*>(address(op, table)), p.table_stride = table.strides()[0];
    p.positions = static_cast<const int64_t*>(address(op, positions)), p.rows_per_pool = qs[0] / ks[0];
    p.position_strides[0] = positions.strides()[0];
    p.position_strides[1] = positions.sizes()[1] > 1 ? positions.strides()[1] : 0;
    for (int64_t row = 0; row < a.batch; row++) {
        int64_t last = 0;
        for (int64_t query = 0; query < a.queries; query++) {
            const int64_t at = p.positions[row * p.position_strides[0] + query * p.position_strides[1]];
            TORCH_CHECK_INDEX(at >= 0 && at / p.size < table.sizes()[1],
                              "a position is outside the page table");
            last = std::max(last, at);
        }
        for (int64_t i = 0, pages = ks[2] / p.size; i <= last / p.size; i++) {
            const int64_t page = p.table[row * p.table_stride + i];
            TORCH_CHECK_INDEX(page >= 0 && page < pages, "a page is outside the cache");
        }
        a.keys = std::max(a.keys, last + 1);
    }
    a.out = heads(out);
    vector_kernels().attention(a, parallel);
    return out;
}

// Runs a rowwise formula. `tensors` are its `count` inputs, and `options` the arguments `dtype` and `order`.
inline Tensor rowwise(const char* op, kernels::Formula formula, const IValue* tensors, int count, double eps,
                      const IValue* options) {
    const Tensor& x = tensor(tensors[0]);
    const auto shape = x.sizes();
    const bool elementwise = kernels::is_elementwise(formula);
    if (shape.empty() && !elementwise)
        bad_arguments(op, "at least one dim", {x});
    const Dims order = dim_order(op, options[1], x, !elementwise);
    kernels::Rowwise r;
    r.formula = formula, r.eps = eps, r.dims = 0;
    for (int i = 0; i < count; i++) {
        r.inputs[i] = floats(op, tensor(tensors[i]));
        if (tensor(tensors[i]).defined() && tensor(tensors[i]).dim() > x.dim())
            bad_arguments(op, "tensors that broadcast to the first", {x, tensor(tensors[i])});
    }
    // Dims of length 1 are left out, and a dim joins the one before it where all inputs allow.
    for (const int64_t dim : order) {
        const bool is_row = !elementwise && dim == order.back();
        bool joins = r.dims > 0 && !is_row;
        int64_t strides[kernels::max_inputs] = {};
        for (int i = 0; i < count; i++) {
            const Tensor& input = tensor(tensors[i]);
            if (input.defined() && (strides[i] = broadcast_stride(input, shape, dim)) < 0)
                bad_arguments(op, "tensors that broadcast to the first", {x, input});
            joins = joins && r.strides[i][r.dims - 1] == strides[i] * shape[dim];
        }
        if (shape[dim] == 1 && !is_row)
            continue;
        if (!joins)
            r.sizes[r.dims++] = 1;
        r.sizes[r.dims - 1] *= shape[dim];
        for (int i = 0; i < count; i++)
            r.strides[i][r.dims - 1] = strides[i];
    }
    if (r.dims == 0) {
        r.sizes[r.dims++] = 1;
        for (int i = 0; i < count; i++)
            r.strides[i][0] = 1;
    }
    Tensor out = allocate(shape, options[0].isNone() ? x.scalar_type() : options[0].toScalarType(), order);
    r.out = floats(op, out);
    if (out.numel())
        vector_kernels().rowwise(r, parallel);
    return out;
}

inline Tensor rms_norm(const IValue* args) {
    return rowwise("rms_norm", kernels::Formula::rms_norm, args, 2, args[2].toDouble(), args + 3);
}

inline Tensor layer_norm(const IValue* args) {
    return rowwise("layer_norm", kernels::Formula::layer_norm, args, 5, args[5].toDouble(), args + 6);
}

inline Tensor rotary(const IValue* args) {
    const Tensor& x = tensor(args[0]);
    if (x.dim() && x.sizes().back() % 2)
        bad_arguments("rotary", "a last dim of even length", {x});
    const auto formula = args[3].toBool() ? kernels::Formula::rotary_pairs : kernels::Formula::rotary_halves;
    return rowwise("rotary", formula, args, 3, 0, args + 4);
}

inline Tensor silu_mul(const IValue* args) {
    return rowwise("silu_mul", kernels::Formula::silu_mul, args, 2, 0, args + 2);
}

inline Tensor gelu_tanh(const IValue* args) {
    return rowwise("gelu_tanh", kernels::Formula::gelu_tanh, args, 1, 0, args + 1);
}

// A lookup in a shard that holds the rows from `start` on of a table of `total` rows. Other rows give zeros.
inline Tensor embedding(const IValue* args) {
    const char* op = "embedding";
    const Tensor &rows = tensor(args[0]), index = tensor(args[1]).contiguous();
    const bool is_long = index.scalar_type() == at::kLong;
    if (rows.dim() != 2 || (!is_long && index.scalar_type() != at::kInt))
        bad_arguments(op, "a table [N, D] and int32 or int64 indices", {rows, index});
    const int64_t held = rows.sizes()[0], width = rows.sizes()[1], start = args[2].toInt();
    const int64_t total = args[3].isNone() ? held : args[3].toInt();
    TORCH_CHECK(start >= 0 && total >= held && start <= total - held,
                "dtorch_native::embedding needs the table's rows to lie within `total`");
    const auto dtype = args[4].isNone() ? rows.scalar_type() : args[4].toScalarType();
    TORCH_CHECK(dtype == rows.scalar_type() || dtype == at::kFloat,
                "dtorch_native::embedding gives the table's dtype or float32");
    const Tensor source = dtype == rows.scalar_type() ? with_dense_rows(rows) : rows;
    Dims shape(index.sizes());
    shape.push_back(width);
    Tensor out(at::detail::empty_cpu(shape, dtype));
    const kernels::Pointer from = floats(op, source), to = floats(op, out);
    const void* indices = address(op, index);
    const size_t bytes = width * kernels::size_of(to.type);
    for (int64_t i = 0, count = index.numel(); i < count; i++) {
        const int64_t row =
            is_long ? static_cast<const int64_t*>(indices)[i] : static_cast<const int32_t*>(indices)[i];
        TORCH_CHECK_INDEX(row >= 0 && row < total, "index out of range in self");
        if (width == 0)
            continue;
        void* target = (to + i * width).data;
        if (row < start || row >= start + held)
            std::memset(target, 0, bytes);
        else if (const auto found = from + (row - start) * source.strides()[0]; from.type == to.type)
            std::memcpy(target, found.data, bytes);
        else
            vector_kernels().widen(found, source.strides()[1], width, static_cast<float*>(target));
    }
    return out;
}

template <Tensor (*function)(const IValue*), int arguments>
void boxed(const c10::OperatorHandle&, torch::jit::Stack* stack) {
    Tensor result = function(stack->data() + stack->size() - arguments);
    torch::jit::drop(*stack, arguments - 1);
    stack->back() = std::move(result);
}

template <Tensor (*function)(const IValue*), int arguments>
void define(torch::Library& library, const char* name, const char* signature) {
    library.def((std::string(name) + "(" + signature + ") -> Tensor").c_str());
    auto kernel = torch::CppFunction::makeFromBoxedFunction<&boxed<function, arguments>>();
    library.impl(name, torch::dispatch(c10::DispatchKey::CPU, std::move(kernel)));
}

#define DTORCH_RESULT ", ScalarType? dtype=None, int[]? order=None"

TORCH_LIBRARY_FRAGMENT(dtorch_native, library) {
    define<linear, 3>(library, "linear", "Tensor x, Tensor weight, Tensor? bias=None");
    define<addmm, 3>(library, "addmm", "Tensor? bias, Tensor x, Tensor weight");
    define<attention, 8>(library, "attention",
                         "Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool is_causal=False, "
                         "float? scale=None, bool skip_masked=False, int[]? order=None");
    define<paged_attention, 8>(library, "paged_attention",
                               "Tensor q, Tensor k, Tensor v, Tensor table, Tensor positions, int page, "
                               "float scale, int? window=None");
    define<rms_norm, 5>(library, "rms_norm", "Tensor x, Tensor? weight, float eps" DTORCH_RESULT);
    define<layer_norm, 8>(library, "layer_norm",
                          "Tensor x, Tensor? weight, Tensor? bias, Tensor? gain, Tensor? shift, "
                          "float eps" DTORCH_RESULT);
    define<rotary, 6>(library, "rotary", "Tensor x, Tensor cos, Tensor sin, bool interleaved" DTORCH_RESULT);
    define<silu_mul, 4>(library, "silu_mul", "Tensor a, Tensor b" DTORCH_RESULT);
    define<gelu_tanh, 3>(library, "gelu_tanh", "Tensor x" DTORCH_RESULT);
    define<embedding, 5>(library, "embedding",
                         "Tensor table, Tensor index, int start=0, int? total=None, ScalarType? dtype=None");
}

#undef DTORCH_RESULT

// A library is never closed, since another thread may still be running its kernels.
inline PyObject* use_kernels(PyObject*, PyObject* path) {
    const char* name = PyBytes_AsString(path);
    if (name == nullptr)
        return nullptr;
    void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    void* entry = library ? dlsym(library, "dtorch_kernels") : nullptr;
    if (entry == nullptr)
        return PyErr_Format(PyExc_ImportError, "%s", dlerror());
    table.store(reinterpret_cast<decltype(&dtorch_kernels)>(entry)(), std::memory_order_release);
    Py_RETURN_NONE;
}

} // namespace dtorch::ops

namespace dtorch {

inline int add_ops(PyObject* module) {
    static PyMethodDef functions[] = {{"use_kernels", ops::use_kernels, METH_O,
                                       "Run the operators on the kernels of the library at a path."},
                                      {nullptr, nullptr, 0, nullptr}};
    return PyModule_AddFunctions(module, functions);
}

} // namespace dtorch
