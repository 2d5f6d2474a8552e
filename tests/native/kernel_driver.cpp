// Runs one vector kernel without torch, so that a build for another CPU can be tested under an emulator.
// The arguments are a kernel's name and numbers. Contiguous inputs come on stdin, and the result goes to
// stdout.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <string>
#include <vector>

#include "api.h"

using namespace dtorch::kernels;

static std::list<std::vector<char>> buffers;

static Pointer allocate(int64_t count, Type type) {
    return {buffers.emplace_back(count * size_of(type)).data(), type};
}

static Pointer read(int64_t count, Type type) {
    const Pointer at = allocate(count, type);
    if (std::fread(at.data, size_of(type), count, stdin) != static_cast<size_t>(count))
        std::exit(2);
    return at;
}

static void serial(int64_t count, int64_t, Body body, void* context) { body(0, count, context); }

int main(int, char** arguments) {
    const std::string kernel = *++arguments;
    const auto next = [&]() -> int64_t { return std::atoll(*++arguments); };
    const Type type = static_cast<Type>(next());
    if (kernel == "product") {
        const int64_t rows = next(), depth = next(), columns = next(), transposed = next();
        const Matmul p{rows,
                       depth,
                       columns,
                       {read(rows * depth, Type::float32), depth, 1},
                       {read(depth * columns, type), transposed ? 1 : columns, transposed ? depth : 1},
                       read(columns, type),
                       1,
                       allocate(rows * columns, Type::float32)};
        dtorch_kernels()->matmul(p, serial);
    } else if (kernel == "attention") {
        const int64_t heads = next(), queries = next(), keys = next(), depth = next(), skips = next();
        const Attention a{1,
                          heads,
                          1,
                          queries,
                          keys,
                          depth,
                          depth,
                          {read(heads * queries * depth, type), {0, queries * depth, depth, 1}},
                          {read(keys * depth, type), {0, 0, depth, 1}},
                          {read(keys * depth, type), {0, 0, depth, 1}},
                          {read(queries * keys, Type::boolean), {0, 0, keys, 1}},
                          {allocate(heads * queries * depth, type), {0, queries * depth, depth, 1}},
                          1 / std::sqrt(static_cast<float>(depth)),
                          false,
                          skips != 0};
        dtorch_kernels()->attention(a, serial);
    } else {
        Rowwise r{};
        r.formula = static_cast<Formula>(next()), r.eps = 1e-3f, r.dims = 2;
        const int64_t inputs = next(), rows = r.sizes[0] = next(), width = r.sizes[1] = next();
        for (int i = 0; i < inputs; i++)
            r.inputs[i] = read(rows * width, type), r.strides[i][0] = width, r.strides[i][1] = 1;
        r.out = allocate(rows * width, type);
        dtorch_kernels()->rowwise(r, serial);
    }
    std::fwrite(buffers.back().data(), 1, buffers.back().size(), stdout);
}
