// Passing objects, tensors and exceptions between Python and C++. All of it needs the GIL.
#pragma once

#include <ATen/core/Tensor.h>
#include <Python.h>

#include <exception>
#include <utility>
#include <vector>

// From libtorch_python, whose own headers would bring in pybind11 and double the build.
extern PyObject* THPVariableClass;
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
namespace torch {
void translate_exception_to_python(const std::exception_ptr& exception);
}

namespace dtorch {

// Thrown when a Python exception is already set.
struct PythonRaised {};

// An owned reference to a Python object.
class Object {
public:
    Object() = default;
    explicit Object(PyObject* owned) : pointer_(owned) {
        if (!owned)
            throw PythonRaised();
    }
    static Object borrow(PyObject* pointer) { return Object(Py_XNewRef(pointer)); }
    Object(const Object& other) : pointer_(Py_XNewRef(other.pointer_)) {}
    Object(Object&& other) noexcept : pointer_(other.release()) {}
    Object& operator=(Object other) noexcept {
        std::swap(pointer_, other.pointer_);
        return *this;
    }
    ~Object() { Py_XDECREF(pointer_); }

    PyObject* get() const { return pointer_; }
    PyObject* release() { return std::exchange(pointer_, nullptr); }
    explicit operator bool() const { return pointer_ != nullptr; }
    Object attribute(const char* name) const { return Object(PyObject_GetAttrString(pointer_, name)); }

private:
    PyObject* pointer_ = nullptr;
};

// The items of a list or a tuple, borrowed.
inline c10::ArrayRef<PyObject*> items(PyObject* sequence) {
    if (!PyList_Check(sequence) && !PyTuple_Check(sequence)) {
        PyErr_Format(PyExc_TypeError, "expected a list or a tuple, not %R", sequence);
        throw PythonRaised();
    }
    return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

inline int64_t integer(PyObject* number) {
    const int64_t value = PyLong_AsLongLong(number);
    if (value == -1 && PyErr_Occurred())
        throw PythonRaised();
    return value;
}

inline std::vector<int64_t> integers(PyObject* sequence) {
    std::vector<int64_t> values;
    for (PyObject* item : items(sequence))
        values.push_back(integer(item));
    return values;
}

// The memory of a buffer, which lasts as long as its owner.
inline char* address(PyObject* buffer) {
    Py_buffer view;
    if (PyObject_GetBuffer(buffer, &view, PyBUF_WRITABLE) < 0)
        throw PythonRaised();
    char* start = static_cast<char*>(view.buf);
    PyBuffer_Release(&view);
    return start;
}

// The tensor that a Python object wraps, or an undefined one if the object is no tensor.
inline at::Tensor tensor_of(PyObject* object) {
    if (!PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass)))
        return {};
    static PyObject* name = PyUnicode_InternFromString("_cdata");
    auto* impl =
        static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(Object(PyObject_GetAttr(object, name)).get()));
    return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

// Converts a C++ exception to the one that Python would have seen, had it made the call.
inline Object exception_of(const std::exception_ptr& thrown) {
    torch::translate_exception_to_python(thrown);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback)
        PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return Object(value);
}

template <typename T>
T& contents(PyObject* capsule) {
    void* pointer = PyCapsule_GetPointer(capsule, T::kName);
    if (!pointer)
        throw PythonRaised();
    return *static_cast<T*>(pointer);
}

template <typename T>
Object capsule(T value) {
    auto destroy = [](PyObject* self) { delete static_cast<T*>(PyCapsule_GetPointer(self, T::kName)); };
    return Object(PyCapsule_New(new T(std::move(value)), T::kName, destroy));
}

// Wraps a function that may throw as a METH_VARARGS function, which sets a Python exception instead.
template <Object (*function)(PyObject*, c10::ArrayRef<PyObject*>)>
PyObject* entry(PyObject* self, PyObject* arguments) {
    try {
        return function(self, items(arguments)).release();
    } catch (const PythonRaised&) {
    } catch (const std::exception&) {
        torch::translate_exception_to_python(std::current_exception());
    }
    return nullptr;
}

} // namespace dtorch
