// Running a Program on one CPU device. The GIL is held only to call back into Python.
#pragma once

#include <c10/util/Exception.h>
#include <torch/library.h>

#include <chrono>
#include <unordered_map>
#include <vector>

#include "collectives.h"
#include "lowering.h"
#include "python.h"

namespace dtorch {

// What a device does for one InferredOp.
struct Operation {
    static constexpr const char* kName = "dtorch_native.operation";
    static constexpr int kMostLowerings = 4;
    enum class Kind { elsewhere, python, kernel, collective };

    Kind kind;
    std::vector<int64_t> written;
    std::vector<Phase> phases;
    Object mailboxes;             // keeps the phases' memory mapped
    std::vector<Lowered> lowered; // one for each form of the inputs
    int lowerings = 0;

    const Lowered* find(const std::vector<at::Tensor>& inputs) const {
        for (const Lowered& each : lowered)
            if (each.takes(inputs))
                return &each;
        return nullptr;
    }
};

// A Program with each InferredOp looked up. `operands` has each step's inputs, then its outputs.
struct Listing {
    static constexpr const char* kName = "dtorch_native.listing";
    struct Step {
        Operation* operation; // null to free the slot `first`
        PyObject* node;
        int first, inputs, outputs;
    };

    std::vector<Step> steps;
    std::vector<int> operands; // an absent input reads the slot of None, which stays empty
    std::vector<int64_t> inputs, results;
    size_t size;
    std::vector<Object> held;
};

// Holds the GIL or does without it, and changes only when it must.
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

// One run of a Listing, beside the dt.DeviceContext `device`.
class Run {
public:
    Run(const Listing& listing, PyObject* device, size_t counted_bytes, bool timed)
        : listing_(listing), device_(Object::borrow(device)),
          communicator_(device_.attribute("communicator")), readers_(device_.attribute("readers")),
          waiting_{address(communicator_.attribute("stopped").get()),
                   device_.attribute("cores_shared").get() == Py_True},
          counted_bytes_(counted_bytes), timed_(timed), slots_(listing.size) {}

    // The results, how far memory rose above its start, and (node, start, end) for each step that was timed.
    Object run(PyObject* inputs) {
        TORCH_CHECK(PyList_Check(inputs) && items(inputs).size() == listing_.inputs.size(),
                    "a Program needs a list with a value for each of its inputs");
        for (size_t k = 0; k < listing_.inputs.size(); k++)
            take(slots_[listing_.inputs[k]], items(inputs)[k]);
        PyList_SetSlice(inputs, 0, PyList_GET_SIZE(inputs), nullptr);
        has_readers_ = PyObject_Size(readers_.get()) > 0;
        for (const Listing::Step& step : listing_.steps)
            step.operation ? run_step(step) : free(slots_[step.first]);
        enter_python();
        Object results(PyList_New(0)), times(PyList_New(0));
        for (int64_t slot : listing_.results)
            PyList_Append(results.get(), give(slots_[slot]).get());
        for (const Time& time : times_)
            PyList_Append(times.get(), Object(Py_BuildValue("OLL", time.node, time.start, time.end)).get());
        for (const std::string& message : warnings_.messages)
            if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0)
                PyErr_Clear(); // a filter has made it an error, but the call has long succeeded
        return Object(Py_BuildValue("OLO", results.get(), peak_, times.get()));
    }

private:
    // A shard, or else an error or a pending value, or neither.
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

    Slot& operand(const Listing::Step& step, int k) { return slots_[listing_.operands[step.first + k]]; }

    void take(Slot& slot, PyObject* value) {
        slot.tensor = tensor_of(value);
        slot.other = slot.tensor.defined() || value == Py_None ? Object() : Object::borrow(value);
        slot.from_python = true;
    }

    static Object give(const Slot& slot) {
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

    size_t counted(const at::Tensor& tensor) const {
        const c10::StorageImpl* storage = storage_of(tensor);
        return storage && storage->nbytes() >= counted_bytes_ ? storage->nbytes() : 0;
    }

    void drop(at::Tensor& tensor) {
        const size_t bytes = counted(tensor);
        if (!bytes)
            return tensor.reset();
        const auto storage = tensor.storage().getWeakStorageImpl();
        tensor.reset();
        risen_ -= storage.expired() ? bytes : 0;
    }

    // Freeing what Python knows takes the GIL, so that waits until a few megabytes have gathered.
    void free(Slot& slot) {
        if (!slot.from_python)
            return drop(slot.tensor);
        deferred_bytes_ += counted(slot.tensor);
        deferred_.push_back(std::move(slot));
        if (deferred_bytes_ >= kMostDeferredBytes || counted_bytes_ == 0)
            enter_python();
    }

    void count_outputs(const Listing::Step& step) {
        for (int k = step.inputs; k < step.inputs + step.outputs; k++) {
            const at::Tensor& output = operand(step, k).tensor;
            size_t bytes = counted(output);
            for (int earlier = 0; bytes && earlier < k; earlier++)
                bytes = storage_of(operand(step, earlier).tensor) == storage_of(output) ? 0 : bytes;
            risen_ += bytes;
        }
        peak_ = std::max(peak_, risen_);
    }

    void run_step(const Listing::Step& step) {
        const Operation::Kind kind = step.operation->kind;
        if (kind == Operation::Kind::elsewhere)
            return;
        const long long start = timed_ ? now() : 0;
        if (kind == Operation::Kind::collective)
            run_collective(step);
        else if (kind == Operation::Kind::python || *waiting_.stopped || !run_kernel(step))
            return run_in_python(step);
        count_outputs(step);
        if (timed_)
            times_.push_back({step.node, start, now()});
    }

    void run_in_python(const Listing::Step& step);

    // Whether the slot has a shard, or is empty, once any pending value has arrived.
    bool resolve(Slot& slot) {
        if (slot.other)
            take(slot, call(device_, "resolve", slot.other.get()).get());
        return !slot.other;
    }

    Object failure(const Listing::Step& step, const std::exception_ptr& thrown) {
        enter_python();
        return call(device_, "fail", step.node, exception_of(thrown).get());
    }

    // False leaves the step, untouched, to Python.
    bool run_kernel(const Listing::Step& step) {
        const Operation& operation = *step.operation;
        for (int k = 0; k < step.inputs; k++)
            if (!resolve(operand(step, k)))
                return false;
        for (size_t k = 0; has_readers_ && k < operation.written.size(); k++) {
            enter_python();
            call(device_, "wait_for_readers", give(operand(step, operation.written[k])).get());
        }
        for (int k = 0; k < step.inputs; k++)
            registers_.push_back(operand(step, k).tensor);
        const Lowered* lowered = operation.find(registers_);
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
            const Object error = failure(step, thrown);
            for (int k = 0; k < step.outputs; k++)
                take(operand(step, step.inputs + k), error.get());
        }
        return ran || thrown;
    }

    void run_collective(const Listing::Step& step) {
        Slot &input = operand(step, 0), &output = operand(step, 1);
        if (!resolve(input))
            take(output, input.other.get());
        else
            output.tensor = input.tensor;
        for (const Phase& phase : step.operation->phases)
            run_phase(step, phase, output);
    }

    // Replace the shard in `slot`. Its error goes to the peers that need it, and they do not wait for more.
    void run_phase(const Listing::Step& step, const Phase& phase, Slot& slot) {
        Transit transit(phase);
        const auto reads_own = [](const Phase::Route& route) { return route.reads_own; };
        std::exception_ptr thrown;
        gil_.release();
        try {
            if (!slot.other || std::none_of(phase.routes.begin(), phase.routes.end(), reads_own))
                transit.prepare(slot.tensor);
        } catch (const std::exception&) {
            thrown = std::current_exception();
        }
        if (thrown)
            take(slot, failure(step, thrown).get());
        for (size_t k = 0; slot.other && !*waiting_.stopped && k < transit.sends.size(); k++) {
            const Object message = call(communicator_, "pack_error", slot.other.get());
            transit.sends[k].error.assign(PyBytes_AS_STRING(message.get()), PyBytes_GET_SIZE(message.get()));
        }
        gil_.release();
        std::vector<std::string> errors;
        const Ending ending = *waiting_.stopped ? Ending::stopped
                                                : exchange(transit.sends, transit.receives, phase.element(),
                                                           phase.reduction, waiting_, errors);
        TORCH_CHECK(ending != Ending::peer_absent,
                    "a peer could not load the native pack. Mend that, or set DTORCH_DISABLE_PLUGINS=native");
        const bool made = transit.result.defined();
        if (ending == Ending::done && made && errors.empty() && !slot.other) {
            transit.finish();
            slot.tensor = transit.result;
            return;
        }
        enter_python();
        if (made) {
            transit.finish();
            slot = Slot{transit.result, {}, false};
        }
        for (auto message = errors.rbegin(); message != errors.rend(); ++message) {
            const Object bytes(PyBytes_FromStringAndSize(message->data(), message->size()));
            const Object error = call(communicator_, "unpack_error", bytes.get());
            if (made)
                take(slot, error.get());
        }
        if (ending == Ending::stopped)
            take(slot, communicator_.attribute("abandoned").get());
    }

    const Listing& listing_;
    const Object device_, communicator_, readers_;
    const Waiting waiting_;
    const size_t counted_bytes_;
    const bool timed_;
    bool has_readers_ = false;
    std::vector<Slot> slots_, deferred_;
    size_t deferred_bytes_ = 0;
    long long risen_ = 0, peak_ = 0;
    std::vector<at::Tensor> registers_;
    torch::jit::Stack stack_;
    std::vector<Time> times_;
    Warnings warnings_;
    c10::WarningUtils::WarningHandlerGuard handling_{&warnings_};
    Gil gil_; // last, so that the members above are destroyed with the GIL held
};

// lower(function, shards), bound to an Operation: call the function, and keep the calls that it makes.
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

inline void Run::run_in_python(const Listing::Step& step) {
    static PyMethodDef definition{"lower", entry<lower>, METH_VARARGS, nullptr};
    enter_python();
    Object inputs(PyList_New(0)), lowering = Object::borrow(Py_None);
    for (int k = 0; k < step.inputs; k++)
        PyList_Append(inputs.get(), give(operand(step, k)).get());
    if (step.operation->kind == Operation::Kind::kernel) {
        const Object bound(PyCapsule_New(step.operation, Operation::kName, nullptr));
        lowering = Object(PyCFunction_New(&definition, bound.get()));
    }
    const Object outputs = call(device_, "run_step", step.node, inputs.get(), lowering.get());
    for (size_t k = 0; k < std::min<size_t>(step.outputs, items(outputs.get()).size()); k++)
        take(operand(step, step.inputs + k), items(outputs.get())[k]);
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

// listing(program, operation_of), where operation_of(inferred) gives what `operation` made for it.
inline Object make_listing(PyObject*, c10::ArrayRef<PyObject*> arguments) {
    const Object program = Object::borrow(arguments.at(0)), steps = program.attribute("steps");
    Listing listing{{}, {}, {}, {}, 0, {steps}};
    std::unordered_map<intptr_t, int> numbers(items(steps.get()).size());
    const auto slot = [&](PyObject* name) {
        const intptr_t key = PyLong_Check(name) ? 2 * integer(name) + 1 : reinterpret_cast<intptr_t>(name);
        return numbers.try_emplace(key, static_cast<int>(numbers.size())).first->second;
    };
    std::unordered_map<PyObject*, Operation*> known;
    for (PyObject* step : items(steps.get())) {
        if (!PyTuple_Check(step)) {
            listing.steps.push_back({nullptr, nullptr, slot(step), 0, 0});
            continue;
        }
        const auto node = items(step), inputs = items(node.at(1)), outputs = items(node.at(2));
        Operation*& operation = known[node[0]];
        if (!operation) {
            listing.held.emplace_back(PyObject_CallOneArg(arguments.at(1), node[0]));
            operation = &contents<Operation>(listing.held.back().get());
        }
        listing.steps.push_back({operation, step, static_cast<int>(listing.operands.size()),
                                 static_cast<int>(inputs.size()), static_cast<int>(outputs.size())});
        for (const auto& side : {inputs, outputs})
            for (PyObject* name : side)
                listing.operands.push_back(slot(name));
    }
    const Object inputs = program.attribute("inputs"), results = program.attribute("results");
    for (PyObject* name : items(inputs.get()))
        listing.inputs.push_back(slot(name));
    for (PyObject* name : items(results.get()))
        listing.results.push_back(slot(name));
    listing.size = numbers.size();
    return capsule(std::move(listing));
}

// run(listing, device, inputs, counted_bytes, timed)
inline Object run_listing(PyObject*, c10::ArrayRef<PyObject*> arguments) {
    return Run(contents<Listing>(arguments.at(0)), arguments.at(1), integer(arguments.at(3)),
               integer(arguments.at(4)))
        .run(arguments[2]);
}

inline int add_runner(PyObject* module) {
    static auto* library = new torch::Library(torch::Library::IMPL, "_", kRecordingKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&Recorder::fallback>());
    static PyMethodDef functions[] = {{"operation", entry<make_operation>, METH_VARARGS, nullptr},
                                      {"listing", entry<make_listing>, METH_VARARGS, nullptr},
                                      {"run", entry<run_listing>, METH_VARARGS, nullptr},
                                      {nullptr, nullptr, 0, nullptr}};
    return PyModule_AddFunctions(module, functions);
}

} // namespace dtorch
