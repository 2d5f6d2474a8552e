// The operators torch.ops.dtorch_native.*: they check their arguments, and hand raw pointers to the vector
// kernels.
#pragma once

#include <Python.h>

namespace dtorch {

inline int add_ops(PyObject*) { return 0; }

} // namespace dtorch
