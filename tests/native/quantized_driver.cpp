// Runs the quantized product without torch, so that it can be built for any instruction set. It reads the
// sizes and then x, the scales and the codes from stdin, and writes the result to stdout.
#include <cstdio>
#include <vector>

#include "product.h"

using namespace dtorch::quantized;

template <class T>
static std::vector<T> take(size_t count) {
    std::vector<T> values(count);
    values.resize(fread(values.data(), sizeof(T), count, stdin));
    return values;
}

int main() {
    const auto sizes = take<int64_t>(6);
    const int64_t rows = sizes[0], depth = sizes[1], columns = sizes[2], per_row = sizes[3], bits = sizes[4];
    auto x = take<float>(rows * depth), scales = take<float>(columns * per_row);
    const auto codes = take<int8_t>(columns * depth * bits / 8);
    std::vector<float> out(rows * columns);
    const Product p{rows,       depth,           columns, per_row,      codes.data(),
                    {x.data()}, {scales.data()}, {},      {out.data()}, sizes[5] != 0};
    const Parallel serial = [](int64_t count, int64_t, Body body, void* context) { body(0, count, context); };
    bits == 8 ? multiply<8>(p, serial) : multiply<4>(p, serial);
    return fwrite(out.data(), sizeof(float), out.size(), stdout) != out.size();
}
