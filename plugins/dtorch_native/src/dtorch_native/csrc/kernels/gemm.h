// Matrix products of many rows (GEMM), which are bound by compute. The right side is a panel: a few of its
// columns, packed as float32 so that they stay in the cache for all rows.
#pragma once

#include "gemv.h"

namespace dtorch::kernels {

constexpr int tile_rows = 6, tile_vectors = registers / 8, panel_width = tile_vectors * lanes;

// out = x @ panel + addend, for up to `tile_rows` rows and whole vectors of columns. The addend may be null.
template <int vectors>
__attribute__((noinline)) void multiply_tile(Rows<const float> x, int64_t rows, const float* panel,
                                             int64_t depth, Rows<const float> addend, Rows<float> out) {
    Floats totals[tile_rows][vectors] = {};
    const float* left[tile_rows];
    DTORCH_UNROLL
    for (int row = 0; row < tile_rows; row++)
        left[row] = x[min(row, rows - 1)];
    for (int64_t k = 0; k < depth; k++, panel += panel_width) {
        Floats right[vectors];
        DTORCH_UNROLL
        for (int v = 0; v < vectors; v++)
            right[v] = load(panel + v * lanes);
        DTORCH_UNROLL
        for (int row = 0; row < tile_rows; row++) {
            const Floats value = splat(left[row][k]);
            DTORCH_UNROLL
            for (int v = 0; v < vectors; v++)
                totals[row][v] = multiply_add(value, right[v], totals[row][v]);
        }
    }
    DTORCH_UNROLL
    for (int row = 0; row < tile_rows; row++) {
        if (row >= rows)
            break;
        DTORCH_UNROLL
        for (int v = 0; v < vectors; v++)
            store(out[row] + v * lanes,
                  addend.data ? totals[row][v] + load(addend[row] + v * lanes) : totals[row][v]);
    }
}

// `multiply_tile` for any number of rows. It writes `columns` rounded up to whole vectors.
inline void multiply_panel(Rows<const float> x, int64_t rows, const float* panel, int64_t columns,
                           int64_t depth, Rows<const float> addend, Rows<float> out) {
    constexpr decltype(&multiply_tile<1>) tiles[] = {
        multiply_tile<1>, multiply_tile<2>, multiply_tile<min(3, tile_vectors)>, multiply_tile<tile_vectors>};
    const auto tile = tiles[divide_up(columns, lanes) - 1];
    for (int64_t row = 0; row < rows; row += tile_rows)
        tile(x.from(row), rows - row, panel, depth, addend.data ? addend.from(row) : addend, out.from(row));
}

} // namespace dtorch::kernels
