// Vectors of floats, as wide as the compiler's flags allow. Only this file names an instruction set.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(DTORCH_PORTABLE)
#define DTORCH_NEON
#include <arm_neon.h>
#endif

#include "api.h"

#define DTORCH_INLINE inline __attribute__((always_inline))
#define DTORCH_UNROLL _Pragma("GCC unroll 16")

namespace dtorch::kernels {

#if defined(__AVX512F__)
constexpr int lanes = 16, registers = 32;
#elif defined(__AVX2__)
constexpr int lanes = 8, registers = 16;
#elif defined(DTORCH_NEON)
constexpr int lanes = 4, registers = 32;
#else
constexpr int lanes = 4, registers = 16;
#endif

typedef float Floats __attribute__((vector_size(lanes * 4)));
typedef int32_t Ints __attribute__((vector_size(lanes * 4)));
typedef uint32_t Words __attribute__((vector_size(lanes * 4)));
typedef uint16_t Shorts __attribute__((vector_size(lanes * 2)));
typedef int16_t Halves __attribute__((vector_size(lanes * 4), may_alias)); // two for each lane

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr float infinity = std::numeric_limits<float>::infinity();

template <class T>
DTORCH_INLINE T bytes_as(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

DTORCH_INLINE Floats splat(float x) { return x - Floats{}; }

// The build forbids the compiler to fuse by itself, so that all instances of a template round alike.
DTORCH_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(DTORCH_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

DTORCH_INLINE Words extend(Shorts x) {
#if defined(__AVX512F__)
    return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu16_epi32((__m128i)x);
#elif defined(DTORCH_NEON)
    return vmovl_u16(x);
#else
    return __builtin_convertvector(x, Words);
#endif
}

DTORCH_INLINE Words load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
    return (Words)_mm512_maskz_cvtepu8_epi32(0xffff, bytes_as<__m128i>(from));
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes_as<int64_t>(from)));
#else
    return Words{from[0], from[1], from[2], from[3]};
#endif
}

DTORCH_INLINE Halves load_halves(const int8_t* from) {
#if defined(__AVX512F__)
    return (Halves)_mm512_maskz_cvtepi8_epi16(0xffffffff, bytes_as<__m256i>(from));
#elif defined(__AVX2__)
    return (Halves)_mm256_cvtepi8_epi16(bytes_as<__m128i>(from));
#else
    typedef int8_t Bytes __attribute__((vector_size(lanes * 2)));
    return __builtin_convertvector(bytes_as<Bytes>(from), Halves);
#endif
}

// Each lane is the sum of the products of its two halves.
DTORCH_INLINE Ints multiply_pairs(Halves a, Halves b) {
#if defined(__AVX512F__)
    return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(DTORCH_NEON)
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
    return ((Ints)((Words)a << 16) >> 16) * ((Ints)((Words)b << 16) >> 16) +
           ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

DTORCH_INLINE Floats load(const float* from) { return bytes_as<Floats>(from); }

DTORCH_INLINE Floats load(const BFloat16* from) { return (Floats)(extend(bytes_as<Shorts>(from)) << 16); }

DTORCH_INLINE Floats load(const Float16* from) {
    const Shorts x = bytes_as<Shorts>(from);
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)x);
#elif defined(DTORCH_NEON)
    return vcvt_f32_f16(vreinterpret_f16_u16(x));
#else
    const Words bits = extend(x), size = bits & 0x7fff;
    const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
    const Words normal = (size << 13) + (112u << 23), special = (size << 13) | 0x7f800000;
    return (Floats)((size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) | (bits & 0x8000) << 16);
#endif
}

DTORCH_INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

// The 16-bit stores round to the nearest value, and ties to the even one.
DTORCH_INLINE void store(BFloat16* to, Floats x) {
    const Words bits = (Words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Shorts result = __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Shorts);
    std::memcpy(to, &result, sizeof result);
}

DTORCH_INLINE void store(Float16* to, Floats x) {
#if defined(__AVX512F__)
    const auto result = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    const auto result = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(DTORCH_NEON)
    const auto result = vcvt_f16_f32(x);
#else
    const Words size = (Words)x & 0x7fffffff;
    const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000; // the addition rounds to 2^-24
    const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Words special = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    const Words bits = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : special;
    const Shorts result = __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000), Shorts);
#endif
    std::memcpy(to, &result, sizeof result);
}

// The first `count` lanes only. Those that a load leaves are zero.
template <class T>
__attribute__((noinline)) Floats load_part(const T* from, int64_t count) {
    T padded[lanes] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return load(padded);
}

template <class T>
__attribute__((noinline)) void store_part(T* to, Floats x, int64_t count) {
    T padded[lanes];
    store(padded, x);
    std::memcpy(to, padded, count * sizeof(T));
}

template <class T>
DTORCH_INLINE Floats load(const T* from, int64_t count) {
    return count >= lanes ? load(from) : load_part(from, count);
}

template <class T>
DTORCH_INLINE void store(T* to, Floats x, int64_t count) {
    count >= lanes ? store(to, x) : store_part(to, x, count);
}

// Calls f(start, count) for each vector of a row. For all but the last, `count` is known when compiling.
template <class F>
DTORCH_INLINE void each_vector(int64_t length, F f) {
    int64_t at = 0;
    for (; at + lanes <= length; at += lanes)
        f(at, std::integral_constant<int64_t, lanes>{});
    if (at < length)
        f(at, length - at);
}

template <int (*source)(int), int... lane>
DTORCH_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, source(lane)...);
#else
    return __builtin_shuffle(a, b, Ints{source(lane)...});
#endif
}

// Lane i of the result is lane source(i) of `a` followed by `b`.
template <int (*source)(int)>
DTORCH_INLINE Floats shuffle(Floats a, Floats b) {
    return shuffle<source>(a, b, std::make_integer_sequence<int, lanes>{});
}

constexpr int evens(int lane) { return 2 * lane; }
constexpr int odds(int lane) { return 2 * lane + 1; }
constexpr int zip_low(int lane) { return lane / 2 + lane % 2 * lanes; }
constexpr int zip_high(int lane) { return zip_low(lane) + lanes / 2; }
constexpr int other_of_pair(int lane) { return (lane ^ 1) + lane % 2 * lanes; }

DTORCH_INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return bytes_as<Ints>(numbers);
}

// Shuffles within runs of four lanes are much quicker than those across them.
constexpr int evens_of_four(int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2 * lanes; }
constexpr int odds_of_four(int lane) { return evens_of_four(lane) + 1; }

template <int distance>
constexpr int swapped(int lane) {
    return (lane ^ distance) % lanes;
}

DTORCH_INLINE Floats add_neighbours(Floats a, Floats b) {
    return shuffle<evens_of_four>(a, b) + shuffle<odds_of_four>(a, b);
}

// The first four lanes of the result are the sums of the four vectors.
DTORCH_INLINE Floats sums(Floats a, Floats b, Floats c, Floats d) {
    Floats x = add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
    if constexpr (lanes > 4)
        x += shuffle<swapped<4>>(x, x);
    if constexpr (lanes > 8)
        x += shuffle<swapped<8>>(x, x);
    return x;
}

DTORCH_INLINE float sum(Floats x) { return sums(x, x, x, x)[0]; }

// A NaN in `b` is ignored.
DTORCH_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }

DTORCH_INLINE float largest(Floats x) {
    x = larger(x, shuffle<swapped<1>>(x, x));
    x = larger(x, shuffle<swapped<2>>(x, x));
    if constexpr (lanes > 4)
        x = larger(x, shuffle<swapped<4>>(x, x));
    if constexpr (lanes > 8)
        x = larger(x, shuffle<swapped<8>>(x, x));
    return x[0];
}

DTORCH_INLINE void transpose(Floats (&rows)[lanes]) {
    DTORCH_UNROLL
    for (int left = lanes; left > 1; left /= 2) {
        Floats zipped[lanes];
        DTORCH_UNROLL
        for (int i = 0; i < lanes / 2; i++) {
            zipped[2 * i] = shuffle<zip_low>(rows[i], rows[i + lanes / 2]);
            zipped[2 * i + 1] = shuffle<zip_high>(rows[i], rows[i + lanes / 2]);
        }
        DTORCH_UNROLL
        for (int i = 0; i < lanes; i++)
            rows[i] = zipped[i];
    }
}

// e^x within two units in the last place. Results under 3e-38 are 0, as subnormal numbers are slow.
DTORCH_INLINE Floats exponential(Floats x) {
    const Floats lowest = splat(-86.5f), highest = splat(89.0f), rounder = splat(0x1.8p23f);
    const Floats bounded = x < lowest ? lowest : x > highest ? highest : x;
    // x = n ln 2 + r, with ln 2 in two parts. Adding `rounder` leaves n in the low bits.
    const Floats shifted = multiply_add(bounded, splat(1.44269504f), rounder), n = shifted - rounder;
    const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), bounded));
    // Taylor's series for 2 e^r, to be multiplied by 2^(n - 1): 2^n itself may be too large.
    constexpr float terms[] = {2.0f / 720, 2.0f / 120, 2.0f / 24, 2.0f / 6, 1.0f, 2.0f, 2.0f};
    Floats series = splat(2.0f / 5040);
    DTORCH_UNROLL
    for (float term : terms)
        series = multiply_add(series, r, splat(term));
    return x < lowest ? Floats{} : series * (Floats)(((Words)shifted + 126) << 23);
}

} // namespace dtorch::kernels
