// The extension module _dtorch_native. No other unit may include torch's headers: parsing them is most of the
// build.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "ops.h"
#include "runner.h"

PyMODINIT_FUNC PyInit__dtorch_native() {
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, "_dtorch_native", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};
    PyObject* module = PyModule_Create(&definition);
    if (module == nullptr)
        return nullptr;
    if (dtorch::add_ops(module) < 0 || dtorch::add_runner(module) < 0) {
        Py_DECREF(module);
        return nullptr;
    }
    return module;
}
