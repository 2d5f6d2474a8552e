// Lowering: recording the dispatcher calls that a Python kernel makes, and replaying them without Python.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "fast_paths.h"

namespace dtorch {

// Torch keeps this key for tests. It sees composite calls whole, and only the recording thread turns it on.
constexpr auto kRecordingKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

inline at::Tensor view_of(const at::Tensor& base, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                          int64_t offset) {
    auto view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(base.storage()),
                                                         base.key_set(), base.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, base.storage_offset() + offset);
    return view;
}

// A tensor's storage, or null if it has none.
inline const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
    return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

// The properties of a tensor that Python code can branch on without reading a value. A replay checks them.
struct TensorGuard {
    c10::ScalarType dtype = c10::ScalarType::Undefined;
    bool conj = false, neg = false;
    c10::DimVector sizes, strides;
    int64_t offset = 0;

    explicit TensorGuard(const at::Tensor& x) {
        if (storage_of(x)) {
            dtype = x.scalar_type(), conj = x.is_conj(), neg = x.is_neg(), offset = x.storage_offset();
            sizes = x.sizes(), strides = x.strides();
        }
    }

    bool matches(const at::Tensor& x) const {
        if (!storage_of(x))
            return dtype == c10::ScalarType::Undefined;
        return x.scalar_type() == dtype && x.sizes() == c10::IntArrayRef(sizes) &&
               x.strides() == c10::IntArrayRef(strides) && x.is_conj() == conj && x.is_neg() == neg;
    }
};

// The recorded ATen calls of one kernel. They work on registers, of which the first are the kernel's inputs.
struct LoweredKernel {
    struct Operand {
        size_t argument;
        int item; // in a list, or -1
        int source;
    };
    struct Result {
        TensorGuard guard; // of a view, `offset` counts from its base
        bool is_base;
    };
    struct Call {
        std::optional<c10::OperatorHandle> op; // none for views, which need no dispatcher
        torch::jit::Stack arguments;
        std::vector<Operand> operands;
        std::vector<Result> results;
        std::vector<int> last_uses;
        bool after_write;
        FastPath fast_path = {};
    };

    std::vector<TensorGuard> inputs;
    bool guards_offset = false;
    std::vector<Call> calls;
    std::vector<int> outputs;

    bool accepts(const std::vector<at::Tensor>& given) const {
        for (size_t k = 0; k < inputs.size(); k++)
            if (!inputs[k].matches(given[k]) ||
                (guards_offset && given[k].defined() && given[k].storage_offset() != inputs[k].offset))
                return false;
        return true;
    }

    // Returns false if a result fails its guard, since Python might have branched another way from there.
    // No input has been written then.
    bool replay(std::vector<at::Tensor>& registers, torch::jit::Stack& stack) const {
        for (const Call& call : calls) {
            const size_t first = registers.size();
            if (call.op)
                dispatch(call, registers, stack);
            else
                for (const auto& [guard, is_base] : call.results) {
                    const at::Tensor& base = registers[call.operands[0].source];
                    registers.push_back(is_base ? base
                                                : view_of(base, guard.sizes, guard.strides, guard.offset));
                }
            bool same = registers.size() == first + call.results.size();
            TORCH_CHECK(same || !call.after_write, "a call gave another number of tensors than before");
            for (size_t k = 0; same && call.op && !call.after_write && k < call.results.size(); k++)
                same = call.results[k].guard.matches(registers[first + k]);
            if (!same)
                return false;
            for (int dead : call.last_uses)
                registers[dead].reset();
        }
        return true;
    }

    // Append the tensors among a call's results. False if there is anything else.
    static bool flatten(c10::ArrayRef<c10::IValue> values, std::vector<at::Tensor>& tensors) {
        bool pure = true;
        for (const c10::IValue& value : values) {
            if (value.isList())
                pure &= flatten(value.toListRef(), tensors);
            else if (value.isTensor() || value.isNone())
                tensors.push_back(value.isNone() ? at::Tensor() : value.toTensor());
            else
                pure = false;
        }
        return pure;
    }

private:
    static void dispatch(const Call& call, std::vector<at::Tensor>& registers, torch::jit::Stack& stack) {
        if (call.fast_path.function) {
            const at::Tensor* tensors[3];
            for (size_t k = 0; k < call.operands.size(); k++)
                tensors[k] = &registers[call.operands[k].source];
            if (at::Tensor result = call.fast_path.function(tensors, call.fast_path); result.defined())
                return registers.push_back(std::move(result));
        }
        stack = call.arguments;
        for (const auto& [argument, item, source] : call.operands) {
            if (item < 0) {
                stack[argument] = registers[source];
                continue;
            }
            if (stack[argument].is(call.arguments[argument]))
                stack[argument] = stack[argument].toList().copy();
            stack[argument].toList().set(item, registers[source]);
        }
        call.op->callBoxed(stack);
        flatten(stack, registers);
        stack.clear();
    }
};

// Records the dispatcher calls of its thread while it lives. It keeps no tensor alive but constants.
class Recorder {
public:
    explicit Recorder(const std::vector<at::Tensor>& inputs) {
        for (const at::Tensor& input : inputs) {
            lowered_.inputs.emplace_back(input);
            add_register(input);
        }
        current_ = this;
    }
    ~Recorder() { current_ = nullptr; }

    static void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
        c10::impl::ExcludeDispatchKeyGuard inner_calls(kRecordingKey);
        current_ && current_->replayable_ ? current_->record(op, *stack) : op.callBoxed(stack);
    }

    // The recording, or nullopt if replaying it might not do what Python would.
    std::optional<LoweredKernel> finish(const std::vector<at::Tensor>& outputs) {
        for (const at::Tensor& output : outputs) {
            lowered_.outputs.push_back(register_of(output));
            replayable_ &= lowered_.outputs.back() >= 0 && !is_constant(output);
        }
        if (!replayable_)
            return std::nullopt;
        std::vector<bool> needed(registers_.size());
        for (int output : lowered_.outputs)
            needed[output] = true;
        for (auto call = lowered_.calls.rbegin(); call != lowered_.calls.rend(); ++call)
            for (const auto& operand : call->operands)
                if (!needed[operand.source]) {
                    needed[operand.source] = true;
                    call->last_uses.push_back(operand.source);
                }
        return std::move(lowered_);
    }

private:
    // Weak references keep the addresses from being used again.
    struct Register {
        c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
        std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
    };

    void add_register(const at::Tensor& x) {
        registers_.push_back({decltype(Register::tensor)(x.getIntrusivePtr()), std::nullopt});
        if (storage_of(x))
            registers_.back().storage = x.storage().getWeakStorageImpl();
        replayable_ &= !x.defined() || storage_of(x);
    }

    int register_of(const at::Tensor& x) const {
        int found = x.defined() ? static_cast<int>(registers_.size()) - 1 : -1;
        while (found >= 0 && registers_[found].tensor._unsafe_get_target() != x.unsafeGetTensorImpl())
            found--;
        return found;
    }

    bool shares_memory(const at::Tensor& x, size_t first_registers) const {
        return std::any_of(registers_.begin(), registers_.begin() + first_registers,
                           [&](const Register& each) {
                               return each.storage && each.storage->_unsafe_get_target() == storage_of(x);
                           });
    }

    bool is_constant(const at::Tensor& x) const {
        return std::count(constants_.begin(), constants_.end(), storage_of(x)) > 0;
    }

    // Adds an argument's tensors to the call's operands, and returns the argument with those left out.
    c10::IValue bind(const c10::IValue& value, LoweredKernel::Operand place, bool written,
                     LoweredKernel::Call& call) {
        if (value.isList()) {
            auto copy = value.toList().copy();
            for (size_t item = 0; item < copy.size(); item++)
                copy.set(item,
                         bind(copy.get(item), {place.argument, static_cast<int>(item), -1}, written, call));
            replayable_ &= place.item < 0;
            return copy;
        }
        replayable_ &= !value.isStorage() && !value.isGenerator();
        if (!value.isTensor() || !value.toTensor().defined())
            return value;
        const at::Tensor& x = value.toTensor();
        place.source = register_of(x);
        if (place.source < 0) {
            replayable_ &=
                !shares_memory(x, registers_.size()) || is_constant(x); // an alias that no recorded call made
            constants_.push_back(storage_of(x));
        } else {
            call.operands.push_back(place);
        }
        replayable_ &= !(written && is_constant(x));
        wrote_ |= written && shares_memory(x, lowered_.inputs.size());
        return place.source < 0 ? value : c10::IValue(at::Tensor());
    }

    void record(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
        const c10::FunctionSchema& schema = op.schema();
        const std::string& name = schema.name();
        const size_t count = schema.arguments().size(), bottom = stack.size() - count;
        if (name == "aten::lift_fresh") // Python has filled this tensor itself, as torch.tensor([1, 2]) does
            return record_literal(stack.back().toTensor());
        replayable_ &= name != "aten::resolve_conj"; // the only sign of tolist() and numpy()
        lowered_.guards_offset |= name.find("as_strided") != std::string::npos || name == "aten::set_";
        const bool after_write = wrote_;
        LoweredKernel::Call call{op, {}, {}, {}, {}, false};
        for (size_t k = 0; k < count; k++) {
            const c10::AliasInfo* alias = schema.arguments()[k].alias_info();
            call.arguments.push_back(bind(stack[bottom + k], {k, -1, -1}, alias && alias->isWrite(), call));
        }
        const bool may_view = !schema.is_mutable() && name.rfind("aten::", 0) == 0 &&
                              call.operands.size() == 1 && call.operands[0].argument == 0 &&
                              call.operands[0].item < 0;
        const at::Tensor base = may_view ? stack[bottom].toTensor() : at::Tensor();
        const torch::jit::Stack given(stack.begin() + bottom, stack.end());
        op.callBoxed(stack);
        std::vector<at::Tensor> results;
        replayable_ &= LoweredKernel::flatten(c10::ArrayRef<c10::IValue>(stack).slice(bottom), results);
        const bool views =
            may_view && !results.empty() && std::all_of(results.begin(), results.end(), [&](auto& y) {
                return storage_of(y) == storage_of(base) && y.dtype() == base.dtype() &&
                       y.is_conj() == base.is_conj() && y.is_neg() == base.is_neg();
            });
        for (const at::Tensor& y : results) {
            call.results.push_back({TensorGuard(y), views && y.is_same(base)});
            call.results.back().guard.offset -= views ? base.storage_offset() : 0;
            add_register(y);
        }
        if (views)
            call.op.reset();
        // After a write no guard is checked, and a constant is in no register.
        const auto tensors = std::count_if(given.begin(), given.end(), [](auto& x) { return x.isTensor(); });
        if (!after_write && results.size() == 1 && call.operands.size() == static_cast<size_t>(tensors))
            call.fast_path = find_fast_path(op.operator_name(), given, results[0]);
        call.after_write = wrote_;
        lowered_.calls.push_back(std::move(call));
    }

    void record_literal(const at::Tensor& x) {
        static const auto clone = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
        const at::Tensor snapshot = x.clone();
        replayable_ &=
            TensorGuard(x).matches(snapshot) && x.storage().resizable(); // or its memory is an array's
        lowered_.calls.push_back(
            {clone, {snapshot, c10::IValue()}, {}, {{TensorGuard(x), false}}, {}, wrote_});
        add_register(x);
    }

    static inline thread_local Recorder* current_ = nullptr;
    c10::impl::IncludeDispatchKeyGuard recording_{kRecordingKey};
    LoweredKernel lowered_;
    std::vector<Register> registers_;
    std::vector<const c10::StorageImpl*> constants_;
    bool replayable_ = true, wrote_ = false;
};

} // namespace dtorch
