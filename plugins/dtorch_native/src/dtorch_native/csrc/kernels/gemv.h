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
template <int count, bool fetches = true, class T>
DTORCH_INLINE void dot_tile(Rows<const float> x, const T* const (&weight)[streams],
                            const int64_t (&columns)[streams], int64_t depth, Rows<float> out) {
    Floats totals[count][streams] = {};
    each_vector(depth, [&](int64_t at, auto n) __attribute__((always_inline)) {
        // One weight at a time beside the rows' values, so that three rows fit 16 registers.
        Floats values[count];
        DTORCH_UNROLL
        for (int row = 0; row < count; row++)
            values[row] = load(x[row] + at, n);
        DTORCH_UNROLL
        for (int s = 0; s < streams; s++) {
            if (fetches)
                prefetch(weight[s] + at, prefetch_bytes);
            const Floats weights = load(weight[s] + at, n);
            DTORCH_UNROLL
            for (int row = 0; row < count; row++)
                totals[row][s] = multiply_add(values[row], weights, totals[row][s]);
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

constexpr int dot_rows = registers > 16 ? 4 : 3;

// `dot_tile` for any number of rows. Those that fill no tile go first, and fetch the weights for the others.
template <class T>
DTORCH_INLINE void dot_tiles(Rows<const float> x, int64_t rows, const T* const (&weight)[streams],
                             const int64_t (&columns)[streams], int64_t depth, Rows<float> out) {
    const int64_t first = (rows - 1) % dot_rows + 1;
    if (first == 1)
        dot_tile<1>(x, weight, columns, depth, out);
    else if (first == 2)
        dot_tile<2>(x, weight, columns, depth, out);
    else if (dot_rows > 3 && first == 3)
        dot_tile<3>(x, weight, columns, depth, out);
    else if (first == dot_rows)
        dot_tile<dot_rows>(x, weight, columns, depth, out);
    for (int64_t row = first; row < rows; row += dot_rows)
        dot_tile<dot_rows, false>(x.from(row), weight, columns, depth, out.from(row));
}

// out[rows, columns] = x[rows, depth] @ weight[columns, depth].T
inline void dot_products(Rows<const float> x, int64_t rows, Pointer weight, int64_t stride, int64_t columns,
                         int64_t depth, Rows<float> out) {
    dispatch_type(weight, [=]<class T>(const T* weights) __attribute__((noinline)) {
        const bool widens = sizeof(T) < sizeof(float) && rows > 3 * dot_rows; // once, and not in each tile
        const int64_t length = divide_up(columns, streams), room = widens ? round_up(depth, lanes) : 0;
        const Scratch scratch(streams * room);
        for (int64_t step = 0; step < length; step++) {
            int64_t picked[streams];
            const T* given[streams];
            const float* wide[streams];
            DTORCH_UNROLL
            for (int s = 0; s < streams; s++) {
                picked[s] = min(s * length + step, columns - 1); // past the end, the last one is repeated
                given[s] = weights + picked[s] * stride, wide[s] = scratch.data() + s * room;
            }
            if (!widens) {
                dot_tiles(x, rows, given, picked, depth, out);
                continue;
            }
            each_vector(depth, [&](int64_t at, auto n) __attribute__((always_inline)) {
                DTORCH_UNROLL
                for (int s = 0; s < streams; s++) {
                    prefetch(given[s] + at, prefetch_bytes);
                    store(scratch.data() + s * room + at, load(given[s] + at, n));
                }
            });
            dot_tiles(x, rows, wide, picked, depth, out);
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
