// The product of floats and a quantized weight. Each group of the input is rounded to 16 bits under a scale
// of its own, so that a group's sum is an exact dot product of integers. Each result is summed in one order,
// whatever the number of rows and threads.
#pragma once

#include <initializer_list>

#include <kernels/memory.h>

namespace dtorch::quantized {

using namespace kernels;

constexpr int group = 32, vectors = group / (2 * lanes); // a group fills so many vectors of Halves
constexpr int tile_columns = 4, tile_rows = registers / 8, block_rows = 32, prefetch_bytes = 1024;

// out[rows, columns] = x[rows, depth] @ weight[columns, depth].T + bias. All are contiguous.
struct Product {
    int64_t rows, depth, columns, scales_per_row;
    const int8_t* codes;
    Pointer x, scales, bias, out;
    bool exact; // a second product, of what rounding x left over, makes the result as good as float32's
};

// Rounds a group of x to integers, in the order in which `unpack` gives the weights, and returns their scale.
// `values` are left with the remainders.
template <int bits>
DTORCH_INLINE float round_group(Floats (&values)[2 * vectors], Halves* to) {
    Floats most = {}, poison = {}, rounded[2 * vectors], apart[2 * vectors];
    DTORCH_UNROLL
    for (const Floats value : values) {
        most = larger(most, (Floats)((Words)value & 0x7fffffff));
        poison += value * 0.0f;
    }
    const float top = largest(most), scale = top > 0x1p-100f ? top / 32767 : 0x1p-114f;
    const Floats rounder = splat(0x1.8p23f); // adding it leaves the nearest integer in a float's low bits
    DTORCH_UNROLL
    for (int v = 0; v < 2 * vectors; v++) {
        rounded[v] = multiply_add(values[v], splat(1 / scale), rounder);
        values[v] = multiply_add(rounder - rounded[v], splat(scale), values[v]);
    }
    DTORCH_UNROLL
    for (int v = 0; v < vectors; v++) { // the even elements, then the odd ones
        apart[v] = shuffle<evens>(rounded[2 * v], rounded[2 * v + 1]);
        apart[vectors + v] = shuffle<odds>(rounded[2 * v], rounded[2 * v + 1]);
    }
    DTORCH_UNROLL
    for (int v = 0; v < vectors; v++) {
        const Floats low = bits == 8 ? apart[v] : shuffle<evens>(apart[2 * v], apart[2 * v + 1]);
        const Floats high = bits == 8 ? apart[vectors + v] : shuffle<odds>(apart[2 * v], apart[2 * v + 1]);
        to[v] = (Halves)(((Words)low & 0xffff) | (Words)high << 16);
    }
    return scale + sum(poison); // NaN if any element is not finite
}

// The codes of a group. Those of four bits come as all the low nibbles, then all the high ones.
template <int bits>
DTORCH_INLINE void unpack(const int8_t* codes, Halves (&to)[vectors]) {
    if constexpr (bits == 8) {
        DTORCH_UNROLL
        for (int v = 0; v < vectors; v++)
            to[v] = load_halves(codes + v * 2 * lanes);
    } else if constexpr (vectors == 1) {
        int8_t twice[group];
        std::memcpy(twice, codes, group / 2), std::memcpy(twice + group / 2, codes, group / 2);
        to[0] = load_halves(twice) << (Halves)(lane_numbers() < lanes / 2 ? 0x000c000c : 0x00080008) >> 12;
    } else {
        DTORCH_UNROLL
        for (int v = 0; v < vectors / 2; v++) {
            const Halves bytes = load_halves(codes + v * 2 * lanes);
            to[v] = bytes << 12 >> 12, to[vectors / 2 + v] = bytes >> 4;
        }
    }
}

// Rows of the input as integers, and the scale of each group. `padded` is the groups in whole vectors.
struct Rounded {
    Halves* values;
    float* scales;
    int64_t groups, padded;

    Rounded from(int64_t row) const {
        return {values + row * groups * vectors, scales + row * padded, groups, padded};
    }
};

// A column's scales from `first` on, once for each of its groups, where several of those share one.
__attribute__((noinline)) inline void repeat_scales(const Product& p, int64_t first, int64_t groups,
                                                    float* to) {
    const int64_t sharing = groups / p.scales_per_row;
    dispatch_type(p.scales, [&]<class T>(const T* scales) {
        for (int64_t index = 0; index < p.scales_per_row; index++) {
            T same[lanes];
            for (T& each : same)
                each = scales[first + index];
            for (int64_t at = 0; at < sharing; at += lanes) // it may write up to a vector past the end
                store(to + index * sharing + at, load(same));
        }
    });
}

// For each row of x and each picked column: a group's scale in the weight times that in x.
template <int rows>
DTORCH_INLINE void multiply_scales(const Product& p, Rounded x, const int64_t (&picked)[tile_columns],
                                   float* to) {
    dispatch_type(p.scales, [&]<class T>(const T* scales) __attribute__((always_inline)) {
        const int64_t total = p.columns * p.scales_per_row;
        DTORCH_UNROLL
        for (int c = 0; c < tile_columns; c++) {
            const int64_t first = picked[c] * p.scales_per_row;
            prefetch(scales + first, 256);
            float* repeated = to + rows * tile_columns * x.padded;
            if (x.groups != p.scales_per_row)
                repeat_scales(p, first, x.groups, repeated);
            for (int64_t at = 0; at < x.groups; at += lanes) { // lanes past the row's end are never used
                const Floats own = x.groups != p.scales_per_row
                                       ? load(repeated + at)
                                       : load(scales + first + at, total - first - at);
                DTORCH_UNROLL
                for (int r = 0; r < rows; r++)
                    store(to + (r * tile_columns + c) * x.padded + at, own * load(x.from(r).scales + at));
            }
        }
    });
}

template <int bits, int rows>
DTORCH_INLINE void multiply_tile(const Product& p, Rounded x, const int64_t (&picked)[tile_columns],
                                 float* factors, float* out) {
    constexpr int group_bytes = group * bits / 8;
    multiply_scales<rows>(p, x, picked, factors);
    const int8_t* codes[tile_columns];
    DTORCH_UNROLL
    for (int c = 0; c < tile_columns; c++)
        codes[c] = p.codes + picked[c] * x.groups * group_bytes;
    Floats totals[rows][tile_columns] = {};
    for (int64_t g = 0; g < x.groups; g++) {
        DTORCH_UNROLL
        for (int c = 0; c < tile_columns; c++) {
            prefetch(codes[c] + g * group_bytes, prefetch_bytes);
            Halves weights[vectors];
            unpack<bits>(codes[c] + g * group_bytes, weights);
            DTORCH_UNROLL
            for (int r = 0; r < rows; r++) {
                Ints dot = {};
                DTORCH_UNROLL
                for (int v = 0; v < vectors; v++)
                    dot += multiply_pairs(weights[v], x.from(r).values[g * vectors + v]);
                const Floats factor = splat(factors[(r * tile_columns + c) * x.padded + g]);
                totals[r][c] = multiply_add(__builtin_convertvector(dot, Floats), factor, totals[r][c]);
            }
        }
    }
    DTORCH_UNROLL
    for (int r = 0; r < rows; r++) {
        const Floats four = sums(totals[r][0], totals[r][1], totals[r][2], totals[r][3]);
        DTORCH_UNROLL
        for (int c = 0; c < tile_columns; c++)
            out[r * p.columns + picked[c]] = four[c];
    }
}

// Columns `begin` to `end` for some rows. A core reads memory fastest from several distant places at once.
template <int bits>
void multiply_columns(const Product& p, Rounded x, int64_t rows, int64_t begin, int64_t end, float* out) {
    const Scratch factors((tile_rows * tile_columns + 1) * x.padded + lanes);
    const int64_t length = divide_up(end - begin, tile_columns);
    for (int64_t step = 0; step < length; step++) {
        int64_t picked[tile_columns];
        DTORCH_UNROLL
        for (int c = 0; c < tile_columns; c++)
            picked[c] = min(begin + c * length + step, end - 1); // past the end, the last one is repeated
        int64_t row = 0;
        for (; row + tile_rows <= rows; row += tile_rows)
            multiply_tile<bits, tile_rows>(p, x.from(row), picked, factors.data(), out + row * p.columns);
        for (; row < rows; row++)
            multiply_tile<bits, 1>(p, x.from(row), picked, factors.data(), out + row * p.columns);
    }
}

// Rounds a row of x into `parts` rows. Each has what the one before it left over.
template <int bits>
void round_row(const float* x, int parts, Rounded to) {
    for (int part = 0; part < parts; part++)
        store(to.from(part).scales + to.padded - lanes, Floats{});
    for (int64_t g = 0; g < to.groups; g++) {
        Floats values[2 * vectors];
        std::memcpy(values, x + g * group, sizeof values);
        for (int part = 0; part < parts; part++)
            to.from(part).scales[g] = round_group<bits>(values, to.from(part).values + g * vectors);
    }
}

template <int bits>
void multiply(const Product& p, Parallel parallel) {
    const int64_t groups = p.depth / group, padded = round_up(groups, lanes);
    const int64_t parts = p.exact ? 2 : 1, height = min(p.rows * parts, block_rows);
    const bool in_place = p.out.type == Type::float32 && !p.exact;
    const Scratch values(height * p.depth / 2), scales(height * padded),
        wide(in_place ? 0 : height * p.columns), spare(max(p.depth, p.bias.data ? p.columns : 0));
    const Rounded x{reinterpret_cast<Halves*>(values.data()), scales.data(), groups, padded};
    for (int64_t top = 0; top < p.rows; top += block_rows / parts) {
        const int64_t rows = min(block_rows / parts, p.rows - top);
        for (int64_t row = 0; row < rows; row++)
            round_row<bits>(as_floats(p.x + (top + row) * p.depth, 1, p.depth, spare.data()), parts,
                            x.from(row * parts));
        float* out = in_place ? static_cast<float*>(p.out.data) + top * p.columns : wide.data();
        constexpr int64_t unit = 16; // columns: threads do not share a cache line of the result
        parallel_for(
            parallel, divide_up(p.columns, unit), unit * p.depth * rows / 4, [&](int64_t begin, int64_t end) {
                multiply_columns<bits>(p, x, rows * parts, begin * unit, min(end * unit, p.columns), out);
            });
        const float* bias = p.bias.data ? as_floats(p.bias, 1, p.columns, spare.data()) : nullptr;
        for (int64_t row = 0; row < rows; row++, out += parts * p.columns) {
            for (const float* addend : {p.exact ? out + p.columns : static_cast<const float*>(nullptr), bias})
                each_vector(addend ? p.columns : 0, [&](int64_t at, auto n) {
                    store(out + at, load(out + at, n) + load(addend + at, n), n);
                });
            if (!in_place)
                narrow(out, p.columns, p.out + (top + row) * p.columns);
        }
    }
}

} // namespace dtorch::quantized
