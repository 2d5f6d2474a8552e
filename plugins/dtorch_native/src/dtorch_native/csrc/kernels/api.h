// The interface of the vector kernels. They are a library of their own for each instruction set, and know
// nothing of torch. The caller has checked all shapes. Strides count elements.
#pragma once

#include <cstdint>

namespace dtorch::kernels {

enum class Type { float32, bfloat16, float16, boolean };

constexpr int64_t size_of(Type type) { return type == Type::float32 ? 4 : type == Type::boolean ? 1 : 2; }

// A typed address. Null stands for an absent tensor.
struct Pointer {
    void* data = nullptr;
    Type type = Type::float32;

    Pointer operator+(int64_t elements) const {
        return {static_cast<char*>(data) + elements * size_of(type), type};
    }
};

// Calls `body` on parts of [0, count) that are no shorter than `grain`, perhaps on several threads.
using Body = void (*)(int64_t begin, int64_t end, void* context);
using Parallel = void (*)(int64_t count, int64_t grain, Body body, void* context);

struct Matrix {
    Pointer at;
    int64_t row_stride, column_stride;
};

// out[rows, columns] = x[rows, depth] @ weight[depth, columns] + bias[columns], summed in float32.
// `out` is contiguous, and one of the weight's strides is 1.
struct Matmul {
    int64_t rows, depth, columns;
    Matrix x, weight;
    Pointer bias;
    int64_t bias_stride;
    Pointer out;
};

// A tensor [batch, head, row, column].
struct Heads {
    Pointer at;
    int64_t strides[4];
};

// Where the keys of a paged cache lie. Key i of batch row b is in the page table[b][i / size], in row
// b / rows_per_pool of `k` and `v`. A query sees the `window` keys that end at its position.
struct Pages {
    const int64_t *table = nullptr, *positions = nullptr;
    int64_t table_stride = 0, position_strides[2] = {};
    int64_t size = 0, rows_per_pool = 1, window = 0;
};

// The columns of `k`, `v` and `out` have stride 1. The mask is boolean or is added to the scores.
struct Attention {
    int64_t batch, heads, kv_heads, queries, keys, depth, value_depth;
    Heads q, k, v, mask, out;
    float scale;
    bool is_causal, skip_masked;
    Pages pages = {}; // in place of a mask. Their size is a multiple of 16
};

// Each formula's inputs, in order. Those in brackets may be absent.
enum class Formula {
    rms_norm,      // x, [weight]
    layer_norm,    // x, [weight], [bias], [gain], [shift]
    rotary_halves, // x, cos, sin
    rotary_pairs,  // x, cos, sin
    silu_mul,      // a, b
    gelu_tanh,     // x
};

constexpr bool is_elementwise(Formula formula) {
    return formula == Formula::silu_mul || formula == Formula::gelu_tanh;
}

constexpr int max_dims = 64, max_inputs = 5;

// A formula along the last of `dims` dims. `out` is contiguous.
struct Rowwise {
    Formula formula;
    float eps;
    int dims;
    int64_t sizes[max_dims];
    Pointer inputs[max_inputs];
    int64_t strides[max_inputs][max_dims];
    Pointer out;
};

// The kernels of one instruction set. No result depends on how `Parallel` divides the work.
struct KernelTable {
    void (*matmul)(const Matmul&, Parallel);
    void (*attention)(const Attention&, Parallel);
    void (*rowwise)(const Rowwise&, Parallel);
    void (*widen)(Pointer from, int64_t stride, int64_t count, float* to);
};

} // namespace dtorch::kernels

extern "C" __attribute__((visibility("default"))) const dtorch::kernels::KernelTable* dtorch_kernels();
