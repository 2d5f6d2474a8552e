// Matrix products of a few rows (GEMV), which are bound by memory. They read the weight once, in place.
#pragma once

#include "memory.h"

namespace dtorch::kernels {

constexpr int64_t gemv_rows = 16;

// A row-major matrix of floats.
template <class T>
struct Rows {
    T* data;
    int64_t stride;

    T* operator[](int64_t row) const { return data + row * stride; }
    Rows from(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
    operator Rows<const T>() const { return {data, stride}; }
};

// One core reads memory fastest from several distant places at once, each fetched this many bytes ahead.
constexpr int streams = 4, prefetch_bytes = 2048;

// The dot products of `count` rows of x with one column from each stream.
template <int count, class T>
DTORCH_INLINE void dot_tile(Rows<const float> x, const T* weight, int64_t stride,
                            const int64_t (&columns)[streams], int64_t depth, Rows<float> out) {
    Floats totals[count][streams] = {};
    each_vector(depth, [&](int64_t at, auto n) __attribute__((always_inline)) {
        Floats weights[streams];
        DTORCH_UNROLL
        for (int s = 0; s < streams; s++) {
            prefetch(weight + columns[s] * stride + at, prefetch_bytes);
            weights[s] = load(weight + columns[s] * stride + at, n);
        }
        DTORCH_UNROLL
        for (int row = 0; row < count; row++) {
            const Floats values = load(x[row] + at, n);
            DTORCH_UNROLL
            for (int s = 0; s < streams; s++)
                totals[row][s] = multiply_add(values, weights[s], totals[row][s]);
        }
    });
    DTORCH_UNROLL
    for (int row = 0; row < count; row++) {
        DTORCH_UNROLL
        for (int s = 0; s < streams; s += 4) {
            const Floats four =
                sums(totals[row][s], totals[row][s + 1], totals[row][s + 2], totals[row][s + 3]);
            DTORCH_UNROLL
            for (int i = 0; i < 4; i++)
                out[row][columns[s + i]] = four[i];
        }
    }
}

// out[rows, columns] = x[rows, depth] @ weight[columns, depth].T
inline void dot_products(Rows<const float> x, int64_t rows, Pointer weight, int64_t stride, int64_t columns,
                         int64_t depth, Rows<float> out) {
    dispatch_type(weight, [=](const auto* weights) __attribute__((noinline)) {
        constexpr int most = registers / 8;
        const int64_t length = divide_up(columns, streams);
        for (int64_t step = 0; step < length; step++) {
            int64_t picked[streams];
            DTORCH_UNROLL
            for (int s = 0; s < streams; s++)
                picked[s] = min(s * length + step, columns - 1); // past the end, the last one is repeated
            for (int64_t row = 0; row < rows; row += most) {
                const int64_t count = min(most, rows - row);
                if (count == 1)
                    dot_tile<1>(x.from(row), weights, stride, picked, depth, out.from(row));
                else if (most > 2 && count == 2)
                    dot_tile<2>(x.from(row), weights, stride, picked, depth, out.from(row));
                else if (most > 3 && count == 3)
                    dot_tile<3>(x.from(row), weights, stride, picked, depth, out.from(row));
                else
                    dot_tile<most>(x.from(row), weights, stride, picked, depth, out.from(row));
            }
        }
    });
}

// Adds to `out` the `count` rows of the weight that lie `apart` rows from each other, scaled by x.
template <int count, class T>
DTORCH_INLINE void add_scaled(Rows<const float> x, int64_t rows, const T* weight, int64_t stride,
                              int64_t apart, int64_t columns, Rows<float> out) {
    each_vector(columns, [&](int64_t at, auto n) __attribute__((always_inline)) {
        Floats weights[count];
        DTORCH_UNROLL
        for (int s = 0; s < count; s++) {
            prefetch(weight + s * apart * stride + at, prefetch_bytes);
            weights[s] = load(weight + s * apart * stride + at, n);
        }
        for (int64_t row = 0; row < rows; row++) {
            Floats total = splat(x[row][0]) * weights[0];
            DTORCH_UNROLL
            for (int s = 1; s < count; s++)
                total = multiply_add(splat(x[row][s * apart]), weights[s], total);
            store(out[row] + at, load(out[row] + at, n) + total, n);
        }
    });
}

// out[rows, columns] += x[rows, depth] @ weight[depth, columns]
inline void add_products(Rows<const float> x, int64_t rows, Pointer weight, int64_t stride, int64_t columns,
                         int64_t depth, Rows<float> out) {
    dispatch_type(weight, [=](const auto* weights) __attribute__((noinline)) {
        const int64_t length = depth / streams;
        for (int64_t k = 0; k < length; k++)
            add_scaled<streams>(x.from(0, k), rows, weights + k * stride, stride, length, columns, out);
        for (int64_t k = length * streams; k < depth; k++)
            add_scaled<1>(x.from(0, k), rows, weights + k * stride, stride, 0, columns, out);
    });
}

} // namespace dtorch::kernels
