// The limit of a Llama's decode step: its matrix-vector products and nothing else.
// Each thread streams its share of the weights, and the threads meet wherever tensor parallelism would.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));

enum { LANES = VECTOR_BYTES / 4, STREAMS = 4, MAX_THREADS = 256, HUGE_PAGE = 2 << 20 };

typedef struct {
    size_t rows, columns;
} Shape;

static size_t weight_bytes, threads, steps, layers, hidden, intermediate, kv_width, vocabulary;
static atomic_size_t arrivals;
static double milliseconds;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static void meet(size_t* awaited) {
    *awaited += threads;
    atomic_fetch_add(&arrivals, 1);
    while (atomic_load(&arrivals) < *awaited) {
    }
}

static void* allocate(size_t bytes) {
    void* memory;
    if (posix_memalign(&memory, HUGE_PAGE, bytes)) {
        fputs("out of memory\n", stderr);
        exit(1);
    }
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

// A thread's rows of a matrix. Splitting by columns instead would read the same number of bytes.
static Shape share(size_t rows, size_t columns) {
    return (Shape){(rows / threads + STREAMS - 1) / STREAMS * STREAMS, columns};
}

static size_t bytes_of(Shape shape) { return shape.rows * shape.columns * weight_bytes; }

// Returns the end of the matrix. Several distant rows are read at once, since one stream cannot fill the bus.
static const Words* multiply(const Words* weights, Shape shape, const Floats* x, float* y) {
    const size_t rows = shape.rows / STREAMS, vectors = shape.columns * weight_bytes / VECTOR_BYTES;
    for (size_t row = 0; row < rows; row++) {
        Floats sums[STREAMS] = {0};
        for (size_t i = 0; i < vectors; i++) {
            for (size_t stream = 0; stream < STREAMS; stream++) {
                const Words w = weights[(stream * rows + row) * vectors + i];
                if (weight_bytes == 4)
                    sums[stream] += (Floats)w * x[i];
                else // a word holds two bfloat16 values
                    sums[stream] += (Floats)(w << 16) * x[2 * i] + (Floats)(w & 0xffff0000) * x[2 * i + 1];
            }
        }
        for (size_t stream = 0; stream < STREAMS; stream++) {
            float sum = 0;
            for (size_t lane = 0; lane < LANES; lane++)
                sum += sums[stream][lane];
            y[stream * rows + row] = sum;
        }
    }
    return weights + shape.rows * vectors;
}

// The same for int8 weights and inputs, with no scales.
static const Words* multiply_bytes(const Words* weights, Shape shape, const int8_t* x, float* y) {
    const size_t rows = shape.rows / STREAMS;
    const int8_t* bytes = (const int8_t*)weights;
    for (size_t row = 0; row < rows; row++) {
        typedef int32_t Sums __attribute__((vector_size(32)));
        Sums sums[STREAMS] = {0};
        for (size_t i = 0; i < shape.columns; i += 32) {
            for (size_t stream = 0; stream < STREAMS; stream++) {
                const int8_t* w = bytes + (stream * rows + row) * shape.columns + i;
#ifdef __AVX2__
                const __m256i a = *(const __m256i*)w, b = *(const __m256i*)(x + i);
                const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
                sums[stream] += (Sums)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#else
                for (size_t k = 0; k < 32; k++)
                    sums[stream][0] += w[k] * x[i + k];
#endif
            }
        }
        for (size_t stream = 0; stream < STREAMS; stream++) {
            int32_t sum = 0;
            for (size_t lane = 0; lane < 8; lane++)
                sum += sums[stream][lane];
            y[stream * rows + row] = sum;
        }
    }
    return weights + bytes_of(shape) / VECTOR_BYTES;
}

static void* decode(void* is_first) {
    const Shape layer[] = {share(hidden + 2 * kv_width, hidden), share(hidden, hidden),
                           share(2 * intermediate, hidden), share(hidden, intermediate)};
    const Shape head = share(vocabulary, hidden);
    size_t bytes = bytes_of(head), awaited = 0;
    for (size_t k = 0; k < 4; k++)
        bytes += layers * bytes_of(layer[k]);

    // Every weight and input is 1, so each output must equal its row's length.
    const size_t longest = vocabulary + 2 * intermediate + 3 * hidden + STREAMS;
    Words* weights = allocate(bytes);
    Floats* x = allocate(longest * sizeof(float));
    float* y = allocate(longest * sizeof(float));
    const uint32_t ones = weight_bytes == 4 ? 0x3f800000 : weight_bytes == 2 ? 0x3f803f80 : 0x01010101;
    for (size_t i = 0; i < bytes / VECTOR_BYTES; i++)
        weights[i] = (Words){0} + ones;
    for (size_t i = 0; i < longest / LANES; i++)
        x[i] = weight_bytes == 1 ? (Floats)weights[0] : (Floats){0} + 1.0f;

    meet(&awaited);
    const double started = now();
    for (size_t step = 0; step < steps; step++) {
        const Words* next = weights;
        for (size_t k = 0; k <= 4 * layers; k++) {
            const Shape shape = k < 4 * layers ? layer[k % 4] : head;
            next = weight_bytes == 1 ? multiply_bytes(next, shape, (const int8_t*)x, y)
                                     : multiply(next, shape, x, y);
            if (y[step % shape.rows] != (float)shape.columns) {
                fputs("a product is wrong: the widths must be multiples of 32\n", stderr);
                exit(1);
            }
            if (k % 2 == 1 || k == 4 * layers)
                meet(&awaited);
        }
    }
    if (is_first)
        milliseconds = (now() - started) / steps;
    return NULL;
}

int main(int argc, char** argv) {
    size_t* arguments[] = {&weight_bytes, &threads,      &steps,    &layers,
                           &hidden,       &intermediate, &kv_width, &vocabulary};
    for (int k = 1; k < argc && argc == 9; k++)
        *arguments[k - 1] = strtoul(argv[k], NULL, 10);
    if ((weight_bytes != 1 && weight_bytes != 2 && weight_bytes != 4) || !threads || threads > MAX_THREADS ||
        !steps) {
        fputs("usage: products 1|2|4 THREADS STEPS LAYERS HIDDEN INTERMEDIATE KV_WIDTH VOCABULARY\n", stderr);
        return 2;
    }
    pthread_t others[MAX_THREADS];
    for (size_t k = 1; k < threads; k++) {
        if (pthread_create(&others[k], NULL, decode, NULL)) {
            fputs("cannot start a thread\n", stderr);
            return 1;
        }
    }
    decode(&milliseconds);
    for (size_t k = 1; k < threads; k++)
        pthread_join(others[k], NULL);
    printf("%f\n", milliseconds);
    return 0;
}
