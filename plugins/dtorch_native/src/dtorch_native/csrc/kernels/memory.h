// Scratch space, conversion between types, and the parallel loop.
#pragma once

#include <new>

#include "vector.h"

namespace dtorch::kernels {

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Uninitialised floats that start on a cache line. A few lie on the stack, which spares a small call malloc.
class Scratch {
public:
    explicit Scratch(int64_t count)
        : data_(count <= stack_floats ? stack_
                                      : static_cast<float*>(::operator new(count * sizeof(float), line))) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() {
        if (data_ != stack_)
            ::operator delete(data_, line);
    }
    float* data() const { return data_; }

private:
#if defined(__SANITIZE_ADDRESS__)
    static constexpr int64_t stack_floats =
        1; // on the heap, an overrun is seen at the very size that was asked for
#else
    static constexpr int64_t stack_floats = 4096;
#endif
    static constexpr std::align_val_t line{64};
    alignas(64) float stack_[stack_floats];
    float* data_;
};

// The address may lie outside any tensor, so it is worked out as an integer.
DTORCH_INLINE void prefetch(const void* at, int64_t bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + bytes));
}

// Calls f with the pointer as its own floating type.
template <class F>
DTORCH_INLINE void dispatch_type(Pointer at, F f) {
    if (at.type == Type::float32)
        f(static_cast<float*>(at.data));
    else if (at.type == Type::bfloat16)
        f(static_cast<BFloat16*>(at.data));
    else
        f(static_cast<Float16*>(at.data));
}

__attribute__((noinline)) inline void widen(Pointer from, int64_t stride, int64_t count, float* to) {
    dispatch_type(from, [=]<class T>(const T* values) {
        if (stride == 1)
            return each_vector(count, [=](int64_t at, auto n) { store(to + at, load(values + at, n), n); });
        for (int64_t at = 0; at < count; at += lanes) {
            T gathered[lanes] = {};
            for (int64_t i = 0; i < min(lanes, count - at); i++)
                gathered[i] = values[(at + i) * stride];
            store(to + at, load(gathered), count - at);
        }
    });
}

__attribute__((noinline)) inline void narrow(const float* from, int64_t count, Pointer to) {
    dispatch_type(to, [=](auto* values) {
        each_vector(count, [=](int64_t at, auto n) { store(values + at, load(from + at, n), n); });
    });
}

// A row as consecutive floats: where it lies if it is that already, or else in `spare`.
inline const float* as_floats(Pointer from, int64_t stride, int64_t count, float* spare) {
    if (from.type == Type::float32 && stride == 1)
        return static_cast<const float*>(from.data);
    widen(from, stride, count, spare);
    return spare;
}

// Copies a block of `from` into rows of floats that lie `stride` apart, padded with zeros to whole vectors.
inline void pack(const Matrix& from, int64_t rows, int64_t columns, float* to, int64_t stride) {
    if (from.row_stride != 1 || from.column_stride == 1) {
        for (int64_t row = 0; row < rows; row++, to += stride) {
            if (from.column_stride == 1 && row + 8 < rows) // the hardware prefetcher misses such long strides
                for (int64_t byte = 0; byte < columns * size_of(from.at.type); byte += 64)
                    prefetch((from.at + (row + 8) * from.row_stride).data, byte);
            if (columns % lanes)
                store(to + columns / lanes * lanes, Floats{});
            widen(from.at + row * from.row_stride, from.column_stride, columns, to);
        }
        return;
    }
    dispatch_type(from.at, [&](const auto* values) {
        const int64_t step = from.column_stride;
        for (int64_t column = 0; column < columns; column += lanes)
            for (int64_t row = 0; row < rows; row += lanes) {
                const auto* corner = values + column * step + row;
                Floats block[lanes];
                if (row + lanes <= rows && column + lanes <= columns) {
                    DTORCH_UNROLL
                    for (int i = 0; i < lanes; i++) {
                        prefetch(corner + i * step, lanes * step * sizeof *corner);
                        block[i] = load(corner + i * step);
                    }
                } else {
                    for (int i = 0; i < lanes; i++)
                        block[i] = column + i < columns ? load(corner + i * step, rows - row) : Floats{};
                }
                transpose(block);
                for (int i = 0; i < min(lanes, rows - row); i++)
                    store(to + (row + i) * stride + column, block[i]);
            }
    });
}

// Calls f(begin, end) on parts of [0, count). `work` is the cost of one item, in elements read or multiplied.
template <class F>
void parallel_for(Parallel parallel, int64_t count, int64_t work, F f) {
    constexpr int64_t min_work_per_thread = 32768;
    const int64_t grain = divide_up(min_work_per_thread, max(work, 1));
    if (count < 2 * grain)
        return f(0, count);
    parallel(
        count, grain, [](int64_t begin, int64_t end, void* f) { (*static_cast<F*>(f))(begin, end); }, &f);
}

} // namespace dtorch::kernels
