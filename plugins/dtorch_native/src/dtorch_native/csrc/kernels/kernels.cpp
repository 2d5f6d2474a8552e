// The one unit of the kernels' library. The compiler's flags choose its instruction set.
#include "attention.h"
#include "matmul.h"
#include "rowwise.h"

const dtorch::kernels::KernelTable* dtorch_kernels() {
    using namespace dtorch::kernels;
    static constexpr KernelTable table{matmul, attention, rowwise, widen};
    return &table;
}
