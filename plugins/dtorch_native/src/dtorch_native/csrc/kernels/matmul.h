// The product of activations and a weight. The order of each sum depends on the shapes and on which way the
// weight lies, but not on its type, so a 16-bit weight matches its float32 copy bit for bit.
#pragma once

#include "gemm.h"

namespace dtorch::kernels {

inline Matrix block_at(const Matrix& m, int64_t row, int64_t column) {
    return {m.at + (row * m.row_stride + column * m.column_stride), m.row_stride, m.column_stride};
}

// A matrix as rows of floats, which are copied only if they are not that already.
class FloatRows {
public:
    FloatRows(const Matrix& m, int64_t rows, int64_t columns)
        : copied_(m.at.type != Type::float32 || m.column_stride != 1),
          copy_(copied_ ? rows * round_up(columns, lanes) : 0),
          rows_{static_cast<const float*>(m.at.data), m.row_stride} {
        if (copied_) {
            rows_ = {copy_.data(), round_up(columns, lanes)};
            pack(m, rows, columns, copy_.data(), rows_.stride);
        }
    }
    operator Rows<const float>() const { return rows_; }

private:
    bool copied_;
    Scratch copy_;
    Rows<const float> rows_;
};

inline void streamed_matmul(const Matmul& p, Parallel parallel) {
    const FloatRows x(p.x, p.rows, p.depth);
    const bool by_dots = p.weight.row_stride == 1, in_place = p.out.type == Type::float32;
    const Scratch wide(in_place ? 0 : p.rows * p.columns), spare(p.bias.data ? p.columns : 0);
    const Rows<float> out{in_place ? static_cast<float*>(p.out.data) : wide.data(), p.columns};
    const float* bias = p.bias.data ? as_floats(p.bias, p.bias_stride, p.columns, spare.data()) : nullptr;
    constexpr int64_t unit = 16; // columns: threads do not share a cache line of the result
    parallel_for(
        parallel, divide_up(p.columns, unit), unit * p.depth * p.rows, [&](int64_t begin, int64_t end) {
            const int64_t first = begin * unit, count = min(end * unit, p.columns) - first;
            const Pointer weight = block_at(p.weight, 0, first).at;
            if (by_dots) {
                dot_products(x, p.rows, weight, p.weight.column_stride, count, p.depth, out.from(0, first));
            } else {
                for (int64_t row = 0; row < p.rows; row++)
                    std::memset(out[row] + first, 0, count * sizeof(float));
                add_products(x, p.rows, weight, p.weight.row_stride, count, p.depth, out.from(0, first));
            }
            for (int64_t row = 0; row < p.rows; row++) {
                float* y = out[row] + first;
                if (bias)
                    each_vector(count, [&](int64_t at, auto n) {
                        store(y + at, load(y + at, n) + load(bias + first + at, n), n);
                    });
                if (!in_place)
                    narrow(y, count, p.out + (row * p.columns + first));
            }
        });
}

inline void packed_matmul(const Matmul& p, Parallel parallel) {
    constexpr int64_t max_rows = 528, max_depth = 768; // so that a panel stays in the second-level cache
    const int64_t panels = divide_up(p.columns, panel_width), blocks = divide_up(p.rows, max_rows);
    const int64_t height = round_up(divide_up(p.rows, blocks), tile_rows);
    const int64_t slice = round_up(divide_up(p.depth, divide_up(p.depth, max_depth)), lanes);
    const int64_t items = divide_up(p.rows, height) * panels;
    parallel_for(parallel, items, height * p.depth * panel_width / 8, [&](int64_t item, int64_t end) {
        const Scratch panel(slice * panel_width), partial(height * panel_width);
        while (item < end) {
            const int64_t top = item / panels * height, rows = min(height, p.rows - top);
            const FloatRows block(block_at(p.x, top, 0), rows, p.depth);
            const Rows<const float> x = block;
            do {
                const int64_t first = item % panels * panel_width,
                              columns = min(panel_width, p.columns - first);
                const Pointer corner = p.out + (top * p.columns + first);
                const bool in_place = p.out.type == Type::float32 && columns % lanes == 0;
                const Rows<float> out = in_place ? Rows<float>{static_cast<float*>(corner.data), p.columns}
                                                 : Rows<float>{partial.data(), panel_width};
                float bias[panel_width] = {};
                if (p.bias.data)
                    widen(p.bias + first * p.bias_stride, p.bias_stride, columns, bias);
                Rows<const float> addend{p.bias.data ? bias : nullptr, 0};
                for (int64_t k = 0; k < p.depth; k += slice, addend = out) {
                    const int64_t depth = min(slice, p.depth - k);
                    pack(block_at(p.weight, k, first), depth, columns, panel.data(), panel_width);
                    multiply_panel(x.from(0, k), rows, panel.data(), columns, depth, addend, out);
                }
                for (int64_t row = 0; row < rows && !in_place; row++)
                    narrow(out[row], columns, corner + row * p.columns);
            } while (++item < end && item % panels);
        }
    });
}

inline void matmul(const Matmul& p, Parallel parallel) {
    const bool few_columns = p.columns < lanes && p.weight.row_stride == 1; // they would not fill a panel
    if (p.rows <= gemv_rows || few_columns || p.depth == 0)
        return streamed_matmul(p, parallel);
    packed_matmul(p, parallel);
}

} // namespace dtorch::kernels
