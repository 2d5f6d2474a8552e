// The one unit of the kernels' library. The compiler's flags choose its instruction set.
#include "attention.h"
#include "product.h"
#include "rowwise.h"

const dtorch::kernels::Table* dtorch_kernels() {
    using namespace dtorch::kernels;
    static constexpr Table table{product, attention, rowwise, widen};
    return &table;
}
