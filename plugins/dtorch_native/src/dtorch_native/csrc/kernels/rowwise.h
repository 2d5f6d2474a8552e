// Norms, rotary embeddings and gates: one pass over memory, a row at a time, in float32.
#pragma once

#include "memory.h"

namespace dtorch::kernels {

// `in` holds x, weight, bias, gain and shift, of which all but x may be null.
inline void norm_row(const float* const* in, int64_t width, float eps, bool centred, float* out) {
    const float *x = in[0], *weight = in[1], *bias = in[2], *gain = in[3], *shift = in[4];
    // The mean is taken from the first value, so that a large offset does not cost a row its precision.
    const float origin = centred ? x[0] : 0;
    const auto moved = [&](int64_t at, int64_t n, float mean) __attribute__((always_inline)) {
        const Floats value = load(x + at, n) - origin - mean;
        return n == lanes ? value : lane_numbers() < static_cast<int32_t>(n) ? value : Floats{};
    };
    // Two sums take turns, which halves the wait for each addition.
    Floats a{}, b{};
    float mean = 0;
    if (centred) {
        each_vector(width, [&](int64_t at, auto n) { a = std::exchange(b, a + moved(at, n, 0)); });
        mean = sum(a + b) / width;
        a = b = Floats{};
    }
    each_vector(width, [&](int64_t at, auto n) {
        const Floats value = moved(at, n, mean);
        a = std::exchange(b, multiply_add(value, value, a));
    });
    const float scale = 1 / __builtin_sqrtf(sum(a + b) / width + eps);
    each_vector(width, [&](int64_t at, auto n) __attribute__((always_inline)) {
        Floats y = moved(at, n, mean) * scale;
        if (weight)
            y *= load(weight + at, n);
        if (bias)
            y += load(bias + at, n);
        if (gain)
            y *= load(gain + at, n);
        if (shift)
            y += load(shift + at, n);
        store(out + at, y, n);
    });
}

inline void rotary_halves_row(const float* const* in, int64_t width, float* out) {
    const float *x = in[0], *cos = in[1], *sin = in[2];
    const int64_t half = width / 2;
    each_vector(half, [&](int64_t at, auto n) __attribute__((always_inline)) {
        const Floats a = load(x + at, n), b = load(x + half + at, n);
        store(out + at, a * load(cos + at, n) - b * load(sin + at, n), n);
        store(out + half + at, b * load(cos + half + at, n) + a * load(sin + half + at, n), n);
    });
}

inline void rotary_pairs_row(const float* const* in, int64_t width, float* out) {
    const float *x = in[0], *cos = in[1], *sin = in[2];
    each_vector(width, [&](int64_t at, auto n) __attribute__((always_inline)) {
        const Floats value = load(x + at, n), turned = shuffle<other_of_pair>(-value, value);
        store(out + at, value * load(cos + at, n) + turned * load(sin + at, n), n);
    });
}

inline void silu_mul_row(const float* const* in, int64_t width, float* out) {
    const float *a = in[0], *b = in[1];
    each_vector(width, [&](int64_t at, auto n) __attribute__((always_inline)) {
        const Floats gate = load(a + at, n);
        store(out + at, gate / (1.0f + exponential(-gate)) * load(b + at, n), n);
    });
}

// x (1 + tanh u) / 2 is x / (1 + e^-2u), where u = sqrt(2 / pi) (x + 0.044715 x^3).
inline void gelu_tanh_row(const float* x, int64_t width, float* out) {
    each_vector(width, [&](int64_t at, auto n) __attribute__((always_inline)) {
        const Floats value = load(x + at, n), cubic = multiply_add(value * value, value * 0.044715f, value);
        store(out + at, value / (1.0f + exponential(cubic * -1.59576912f)), n);
    });
}

inline void formula_row(const Rowwise& r, const float* const* in, int64_t width, float* out) {
    switch (r.formula) {
    case Formula::rms_norm:
    case Formula::layer_norm:
        return norm_row(in, width, r.eps, r.formula == Formula::layer_norm, out);
    case Formula::rotary_halves:
        return rotary_halves_row(in, width, out);
    case Formula::rotary_pairs:
        return rotary_pairs_row(in, width, out);
    case Formula::silu_mul:
        return silu_mul_row(in, width, out);
    case Formula::gelu_tanh:
        return gelu_tanh_row(in[0], width, out);
    }
}

inline void rowwise(const Rowwise& r, Parallel parallel) {
    const int last = r.dims - 1;
    // A long row of an elementwise formula is cut into pieces, for the cache and for the threads.
    const int64_t width = r.sizes[last], piece = is_elementwise(r.formula) ? min(width, 1024) : width;
    const int64_t pieces = divide_up(width, piece), room = round_up(piece, lanes);
    int64_t rows = 1;
    for (int dim = 0; dim < last; dim++)
        rows *= r.sizes[dim];
    parallel_for(parallel, rows * pieces, piece, [&](int64_t begin, int64_t end) {
        const bool in_place = r.out.type == Type::float32;
        bool converts = !in_place;
        for (int i = 0; i < max_inputs; i++)
            converts |= r.inputs[i].data && (r.inputs[i].type != Type::float32 || r.strides[i][last] != 1);
        const Scratch spare(converts ? (max_inputs + 1) * room : 0);
        int64_t index[max_dims], row = begin / pieces, column = begin % pieces * piece;
        for (int64_t dim = last - 1, rest = row; dim >= 0; rest /= r.sizes[dim--])
            index[dim] = rest % r.sizes[dim];
        const float* in[max_inputs] = {};
        const void* held[max_inputs] = {}; // what `in` was read from: a weight is widened once
        for (int64_t item = begin; item < end; item++) {
            const int64_t count = min(piece, width - column);
            for (int i = 0; i < max_inputs; i++) {
                if (!r.inputs[i].data)
                    continue;
                int64_t offset = column * r.strides[i][last];
                for (int dim = 0; dim < last; dim++)
                    offset += index[dim] * r.strides[i][dim];
                const Pointer from = r.inputs[i] + offset;
                if (std::exchange(held[i], from.data) != from.data || pieces > 1)
                    in[i] = as_floats(from, r.strides[i][last], count,
                                      converts ? spare.data() + (i + 1) * room : nullptr);
            }
            const Pointer to = r.out + (row * width + column);
            formula_row(r, in, count, in_place ? static_cast<float*>(to.data) : spare.data());
            if (!in_place)
                narrow(spare.data(), count, to);
            if ((column += piece) < width)
                continue;
            column = 0, row++;
            for (int dim = last - 1; dim >= 0 && ++index[dim] == r.sizes[dim]; dim--)
                index[dim] = 0;
        }
    });
}

} // namespace dtorch::kernels
