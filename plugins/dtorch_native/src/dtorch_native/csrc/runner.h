// Running a Program on one CPU device. The GIL is held only to call back into Python.
#pragma once

#include <c10/util/Exception.h>
#include <torch/library.h>

#include <chrono>
#include <unordered_map>
#include <vector>

#include "allocator.h"
#include "collectives.h"
#include "lowering.h"
#include "python.h"

namespace dtorch {

// How one device runs an InferredOp, and the lowerings of its kernel so far.
struct Operation {
    static constexpr const char* kName = "dtorch_native.operation";
    static constexpr int kMostLowerings = 4;
    enum class Kind { elsewhere, python, kernel, collective };

    Kind kind;
    std::vector<int64_t> written;
    std::vector<Phase> phases;
    Object mailboxes;                   // keeps the phases' memory mapped
    std::vector<LoweredKernel> lowered; // one for each set of input dtypes and strides
    int lowerings = 0;

    const LoweredKernel* find(const std::vector<at::Tensor>& inputs) const {
        for (const LoweredKernel& each : lowered)
            if (each.accepts(inputs))
                return &each;
        return nullptr;
    }
};

// A Program prepared for one device: slots are numbered, and each InferredOp is resolved to its Operation.
// `operands` has each step's input slots, then its output slots.
struct Executable {
    static constexpr const char* kName = "dtorch_native.executable";
    struct Step {
        Operation* operation; // null to free the slot `first`
        PyObject* node;
        int first, inputs, outputs;
    };

    std::vector<Step> steps;
    std::vector<int> operands; // an absent input reads the slot of None, which stays empty
    std::vector<int64_t> inputs, results;
    size_t size;
    std::vector<Object> owners;
};

// Takes and releases the GIL lazily, so that consecutive steps which need the same state do not switch.
class Gil {
public:
    ~Gil() { hold(); }
    void hold() {
        if (state_)
            PyEval_RestoreThread(std::exchange(state_, nullptr));
    }
    void release() {
        if (!state_)
            state_ = PyEval_SaveThread();
    }

private:
    PyThreadState* state_ = nullptr;
};

// Keeps torch's warnings for Python's filters. By default they would be printed at every call.
struct Warnings : c10::WarningHandler {
    std::vector<std::string> messages;
    void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }
};

// One run of an Executable. `device` is the extend.DeviceContext that runs the steps which need Python.
class Run {
public:
    Run(const Executable& executable, PyObject* device, size_t counted_bytes, bool timed)
        : executable_(executable), device_(Object::borrow(device)),
          communicator_(device_.attribute("communicator")), readers_(device_.attribute("readers")),
          wait_policy_{address(communicator_.attribute("stopped").get()),
                       device_.attribute("cores_shared").get() == Py_True},
          counted_bytes_(counted_bytes), timed_(timed), slots_(executable.size) {}

    // Returns the results, the peak of memory above its start, and (node, start, end) for each timed step.
    Object run(PyObject* inputs) {
        TORCH_CHECK(PyList_Check(inputs) && items(inputs).size() == executable_.inputs.size(),
                    "a Program needs a list with a value for each of its inputs");
        for (size_t k = 0; k < executable_.inputs.size(); k++)
            assign(slots_[executable_.inputs[k]], items(inputs)[k]);
        PyList_SetSlice(inputs, 0, PyList_GET_SIZE(inputs), nullptr);
        has_readers_ = PyObject_Size(readers_.get()) > 0;
        for (const Executable::Step& step : executable_.steps)
            step.operation ? run_step(step) : free(slots_[step.first]);
        enter_python();
        Object results(PyList_New(0)), times(PyList_New(0));
        for (int64_t slot : executable_.results)
            PyList_Append(results.get(), to_python(slots_[slot]).get());
        for (const Time& time : times_)
            PyList_Append(times.get(), Object(Py_BuildValue("OLL", time.node, time.start, time.end)).get());
        for (const std::string& message : warnings_.messages)
            if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0)
                PyErr_Clear(); // a filter has made it an error, but the call has long succeeded
        return Object(Py_BuildValue("OLO", results.get(), peak_, times.get()));
    }

private:
    // Holds a shard in `tensor`, or an error or a pending value in `other`, or nothing.
    struct Slot {
        at::Tensor tensor;
        Object other;
        bool from_python = false;
    };
    struct Time {
        PyObject* node;
        long long start, end;
    };
    static constexpr size_t kMostDeferredBytes = 4 << 20;

    static long long now() {
        return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
    }

    Slot& operand(const Executable::Step& step, int k) {
        return slots_[executable_.operands[step.first + k]];
    }

    void assign(Slot& slot, PyObject* value) {
        slot.tensor = tensor_of(value);
        slot.other = slot.tensor.defined() || value == Py_None ? Object() : Object::borrow(value);
        slot.from_python = true;
    }

    static Object to_python(const Slot& slot) {
        return slot.other ? slot.other : Object(THPVariable_Wrap(slot.tensor));
    }

    template <typename... Arguments>
    Object call(const Object& owner, const char* method, Arguments... arguments) {
        enter_python();
        Object result(PyObject_CallFunctionObjArgs(owner.attribute(method).get(), arguments..., nullptr));
        has_readers_ = PyObject_Size(readers_.get()) > 0;
        return result;
    }

    void enter_python() {
        gil_.hold();
        for (Slot& slot : deferred_)
            drop(slot.tensor);
        deferred_.clear();
        deferred_bytes_ = 0;
    }

    size_t counted_size(const at::Tensor& tensor) const {
        const c10::StorageImpl* storage = storage_of(tensor);
        return storage && storage->nbytes() >= counted_bytes_ ? storage->nbytes() : 0;
    }

    void drop(at::Tensor& tensor) {
        const size_t bytes = counted_size(tensor);
        if (!bytes)
            return tensor.reset();
        const auto storage = tensor.storage().getWeakStorageImpl();
        tensor.reset();
        allocated_ -= storage.expired() ? bytes : 0;
    }

    // Freeing a tensor that Python has seen takes the GIL, so it is deferred until a few megabytes are due.
    void free(Slot& slot) {
        if (!slot.from_python)
            return drop(slot.tensor);
        deferred_bytes_ += counted_size(slot.tensor);
        deferred_.push_back(std::move(slot));
        if (deferred_bytes_ >= kMostDeferredBytes || counted_bytes_ == 0)
            enter_python();
    }

    void count_outputs(const Executable::Step& step) {
        for (int k = step.inputs; k < step.inputs + step.outputs; k++) {
            const at::Tensor& output = operand(step, k).tensor;
            size_t bytes = counted_size(output);
            for (int earlier = 0; bytes && earlier < k; earlier++)
                bytes = storage_of(operand(step, earlier).tensor) == storage_of(output) ? 0 : bytes;
            allocated_ += bytes;
        }
        peak_ = std::max(peak_, allocated_);
    }

    void run_step(const Executable::Step& step) {
        const Operation::Kind kind = step.operation->kind;
        if (kind == Operation::Kind::elsewhere)
            return;
        const long long start = timed_ ? now() : 0;
        if (kind == Operation::Kind::collective)
            run_collective(step);
        else if (kind == Operation::Kind::python || *wait_policy_.stopped || !run_kernel(step))
            return run_in_python(step);
        count_outputs(step);
        if (timed_)
            times_.push_back({step.node, start, now()});
    }

    void run_in_python(const Executable::Step& step);

    // Waits for a pending value in the slot. Returns false if the slot holds an error.
    bool resolve(Slot& slot) {
        if (slot.other)
            assign(slot, call(device_, "resolve", slot.other.get()).get());
        return !slot.other;
    }

    Object record_error(const Executable::Step& step, const std::exception_ptr& thrown) {
        enter_python();
        return call(device_, "fail", step.node, exception_of(thrown).get());
    }

    // Replays the step's lowering. Returns false, with nothing written, if Python must run the step.
    bool run_kernel(const Executable::Step& step) {
        const Operation& operation = *step.operation;
        for (int k = 0; k < step.inputs; k++)
            if (!resolve(operand(step, k)))
                return false;
        for (size_t k = 0; has_readers_ && k < operation.written.size(); k++) {
            enter_python();
            call(device_, "wait_for_readers", to_python(operand(step, operation.written[k])).get());
        }
        for (int k = 0; k < step.inputs; k++)
            registers_.push_back(operand(step, k).tensor);
        const LoweredKernel* lowered = operation.find(registers_);
        bool ran = false;
        std::exception_ptr thrown;
        if (lowered) {
            gil_.release();
            try {
                ran = lowered->replay(registers_, stack_);
            } catch (const std::exception&) {
                thrown = std::current_exception();
            }
        }
        for (int k = 0; ran && k < step.outputs; k++)
            operand(step, step.inputs + k).tensor = registers_[lowered->outputs[k]];
        registers_.clear();
        stack_.clear();
        if (thrown) {
            const Object error = record_error(step, thrown);
            for (int k = 0; k < step.outputs; k++)
                assign(operand(step, step.inputs + k), error.get());
        }
        return ran || thrown;
    }

    void run_collective(const Executable::Step& step) {
        Slot &input = operand(step, 0), &output = operand(step, 1);
        if (!resolve(input))
            assign(output, input.other.get());
        else
            output.tensor = input.tensor;
        for (const Phase& phase : step.operation->phases)
            run_phase(step, phase, output);
    }

    // Replaces the shard in `slot` by the phase's result. An error in the slot is sent in place of the data.
    void run_phase(const Executable::Step& step, const Phase& phase, Slot& slot) {
        PhaseBuffers buffers(phase);
        const auto reads_own = [](const Phase::Route& route) { return route.reads_own; };
        std::exception_ptr thrown;
        gil_.release();
        try {
            if (!slot.other || std::none_of(phase.routes.begin(), phase.routes.end(), reads_own))
                buffers.prepare(slot.tensor);
        } catch (const std::exception&) {
            thrown = std::current_exception();
        }
        if (thrown)
            assign(slot, record_error(step, thrown).get());
        for (size_t k = 0; slot.other && !*wait_policy_.stopped && k < buffers.sends.size(); k++) {
            const Object message = call(communicator_, "pack_error", slot.other.get());
            buffers.sends[k].error.assign(PyBytes_AS_STRING(message.get()), PyBytes_GET_SIZE(message.get()));
        }
        gil_.release();
        std::vector<std::string> errors;
        const Status status = *wait_policy_.stopped
                                  ? Status::stopped
                                  : exchange(buffers.sends, buffers.receives, phase.element(),
                                             phase.reduction, wait_policy_, errors);
        TORCH_CHECK(status != Status::peer_absent,
                    "a peer could not load the native pack. Mend that, or set DTORCH_DISABLE_PLUGINS=native");
        const bool made = buffers.result.defined();
        if (status == Status::done && made && errors.empty() && !slot.other) {
            buffers.finish();
            slot.tensor = buffers.result;
            return;
        }
        enter_python();
        if (made) {
            buffers.finish();
            slot = Slot{buffers.result, {}, false};
        }
        for (auto message = errors.rbegin(); message != errors.rend(); ++message) {
            const Object bytes(PyBytes_FromStringAndSize(message->data(), message->size()));
            const Object error = call(communicator_, "unpack_error", bytes.get());
            if (made)
                assign(slot, error.get());
        }
        if (status == Status::stopped)
            assign(slot, communicator_.attribute("abandoned").get());
    }

    const Executable& executable_;
    const Object device_, communicator_, readers_;
    const WaitPolicy wait_policy_;
    const size_t counted_bytes_;
    const bool timed_;
    bool has_readers_ = false;
    std::vector<Slot> slots_, deferred_;
    size_t deferred_bytes_ = 0;
    long long allocated_ = 0, peak_ = 0;
    std::vector<at::Tensor> registers_;
    torch::jit::Stack stack_;
    std::vector<Time> times_;
    Warnings warnings_;
    c10::WarningUtils::WarningHandlerGuard handling_{&warnings_};
    DeviceAllocator::Scope allocating_;
    Gil gil_; // last, so that the members above are destroyed with the GIL held
};

// lower(function, shards), bound to an Operation: call the function, and record its ATen calls.
inline Object lower(PyObject* self, c10::ArrayRef<PyObject*> arguments) {
    Operation& operation = contents<Operation>(self);
    std::vector<at::Tensor> inputs, outputs;
    for (PyObject* shard : items(arguments.at(1)))
        inputs.push_back(tensor_of(shard));
    if (operation.lowerings == Operation::kMostLowerings || operation.find(inputs))
        return Object(PyObject_CallOneArg(arguments[0], arguments[1]));
    Object shards(PyList_New(0));
    for (auto x = inputs.begin(); x != inputs.end(); ++x) {
        // With one shard given twice, the calls would not show which input goes where.
        if (x->defined() && std::any_of(inputs.begin(), x, [&](auto& other) { return x->is_same(other); }))
            *x = view_of(*x, x->sizes(), x->strides(), 0);
        PyList_Append(shards.get(), Object(THPVariable_Wrap(*x)).get());
    }
    Recorder recorder(inputs);
    Object result(PyObject_CallOneArg(arguments[0], shards.get()));
    for (PyObject* shard : items(result.get()))
        outputs.push_back(tensor_of(shard));
    operation.lowerings++;
    if (auto lowered = recorder.finish(outputs))
        operation.lowered.push_back(std::move(*lowered));
    return result;
}

inline void Run::run_in_python(const Executable::Step& step) {
    static PyMethodDef definition{"lower", entry<lower>, METH_VARARGS, nullptr};
    enter_python();
    Object inputs(PyList_New(0)), lowering = Object::borrow(Py_None);
    for (int k = 0; k < step.inputs; k++)
        PyList_Append(inputs.get(), to_python(operand(step, k)).get());
    if (step.operation->kind == Operation::Kind::kernel) {
        const Object bound(PyCapsule_New(step.operation, Operation::kName, nullptr));
        lowering = Object(PyCFunction_New(&definition, bound.get()));
    }
    const Object outputs = call(device_, "run_step", step.node, inputs.get(), lowering.get());
    for (size_t k = 0; k < std::min<size_t>(step.outputs, items(outputs.get()).size()); k++)
        assign(operand(step, step.inputs + k), items(outputs.get())[k]);
    count_outputs(step);
}

// operation(kind, written, phases)
inline Object make_operation(PyObject*, c10::ArrayRef<PyObject*> arguments) {
    Operation operation{static_cast<Operation::Kind>(integer(arguments.at(0))),
                        integers(arguments.at(1)),
                        {},
                        Object::borrow(arguments.at(2)),
                        {}};
    for (PyObject* phase : items(arguments[2]))
        operation.phases.emplace_back(items(phase));
    return capsule(std::move(operation));
}

// executable(program, operation_of), where operation_of(inferred) gives what `operation` made for it.
inline Object make_executable(PyObject*, c10::ArrayRef<PyObject*> arguments) {
    const Object program = Object::borrow(arguments.at(0)), steps = program.attribute("steps");
    Executable executable{{}, {}, {}, {}, 0, {steps}};
    std::unordered_map<intptr_t, int> numbers(items(steps.get()).size());
    const auto slot = [&](PyObject* name) {
        const intptr_t key = PyLong_Check(name) ? 2 * integer(name) + 1 : reinterpret_cast<intptr_t>(name);
        return numbers.try_emplace(key, static_cast<int>(numbers.size())).first->second;
    };
    std::unordered_map<PyObject*, Operation*> known;
    for (PyObject* step : items(steps.get())) {
        if (!PyTuple_Check(step)) {
            executable.steps.push_back({nullptr, nullptr, slot(step), 0, 0});
            continue;
        }
        const auto node = items(step), inputs = items(node.at(1)), outputs = items(node.at(2));
        Operation*& operation = known[node[0]];
        if (!operation) {
            executable.owners.emplace_back(PyObject_CallOneArg(arguments.at(1), node[0]));
            operation = &contents<Operation>(executable.owners.back().get());
        }
        executable.steps.push_back({operation, step, static_cast<int>(executable.operands.size()),
                                    static_cast<int>(inputs.size()), static_cast<int>(outputs.size())});
        for (const auto& side : {inputs, outputs})
            for (PyObject* name : side)
                executable.operands.push_back(slot(name));
    }
    const Object inputs = program.attribute("inputs"), results = program.attribute("results");
    for (PyObject* name : items(inputs.get()))
        executable.inputs.push_back(slot(name));
    for (PyObject* name : items(results.get()))
        executable.results.push_back(slot(name));
    executable.size = numbers.size();
    return capsule(std::move(executable));
}

// run(executable, device, inputs, counted_bytes, timed)
inline Object run_executable(PyObject*, c10::ArrayRef<PyObject*> arguments) {
    return Run(contents<Executable>(arguments.at(0)), arguments.at(1), integer(arguments.at(3)),
               integer(arguments.at(4)))
        .run(arguments[2]);
}

inline int add_runner(PyObject* module) {
    static auto* library = new torch::Library(torch::Library::IMPL, "_", kRecordingKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&Recorder::fallback>());
    DeviceAllocator::install();
    static PyMethodDef functions[] = {{"operation", entry<make_operation>, METH_VARARGS, nullptr},
                                      {"executable", entry<make_executable>, METH_VARARGS, nullptr},
                                      {"run", entry<run_executable>, METH_VARARGS, nullptr},
                                      {nullptr, nullptr, 0, nullptr}};
    return PyModule_AddFunctions(module, functions);
}

} // namespace dtorch
