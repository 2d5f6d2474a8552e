// Fast paths for the commonest tiny calls of a decode step. They match ATen bit for bit, and skip its set-up,
// which alone takes microseconds once the weights have flushed the caches.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstring>

namespace dtorch {

// `function` maps the call's tensors to its result. An undefined result leaves the call to ATen.
struct FastPath {
    at::Tensor (*function)(const at::Tensor* const* tensors, const FastPath& path) = nullptr;
    int64_t dim = 0;
    c10::DimVector strides; // of a new result
};

inline at::Tensor add_floats(const at::Tensor* const* tensors, const FastPath& path) {
    at::Tensor sum(at::detail::empty_strided_cpu(tensors[0]->sizes(), path.strides, c10::kFloat));
    const auto* a = static_cast<const float*>(tensors[0]->const_data_ptr());
    const auto* b = static_cast<const float*>(tensors[1]->const_data_ptr());
    auto* out = static_cast<float*>(sum.data_ptr());
    for (int64_t i = 0, count = sum.numel(); i < count; i++)
        out[i] = a[i] + b[i];
    return sum;
}

// index_copy_ with a single index, between contiguous tensors.
inline at::Tensor index_copy_one(const at::Tensor* const* tensors, const FastPath& path) {
    const at::Tensor &target = *tensors[0], &source = *tensors[2];
    const int64_t index = *static_cast<const int64_t*>(tensors[1]->const_data_ptr());
    const int64_t length = target.sizes()[path.dim];
    if (index < 0 || index >= length || target.is_alias_of(source) || target.is_alias_of(*tensors[1]))
        return {};
    const size_t bytes = c10::multiply_integers(target.sizes().slice(path.dim + 1)) * target.itemsize();
    const auto* from = static_cast<const char*>(source.const_data_ptr());
    auto* to = static_cast<char*>(target.data_ptr()) + index * bytes;
    for (size_t done = 0, total = source.nbytes(); done < total; done += bytes)
        std::memcpy(to + done * length, from + done, bytes);
    return target;
}

// The fast path, if there is one, for a call that ATen has accepted with these arguments and this result.
inline FastPath find_fast_path(const c10::OperatorName& name, c10::ArrayRef<c10::IValue> arguments,
                               const at::Tensor& result) {
    constexpr int64_t kMostElements = 8192;
    const auto plain = [](const at::Tensor& x) {
        return x.is_cpu() && x.is_contiguous() && x.numel() && !x.is_conj() && !x.is_neg() &&
               !x._is_zerotensor();
    };
    for (const c10::IValue& each : arguments)
        if (each.isTensor() && !(each.toTensor().defined() && plain(each.toTensor())))
            return {};
    if (name.name == "aten::add" && name.overload_name == "Tensor") {
        const at::Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
        if (a.scalar_type() == c10::kFloat && b.scalar_type() == c10::kFloat && a.sizes() == b.sizes() &&
            a.numel() <= kMostElements && arguments[2].isInt() && arguments[2].toInt() == 1 && plain(result))
            return {add_floats, 0, c10::DimVector(result.strides())};
    } else if (name.name == "aten::index_copy_" && name.overload_name.empty()) {
        const at::Tensor &target = arguments[0].toTensor(), &source = arguments[3].toTensor();
        if (target.dim() && target.dim() == source.dim() && arguments[2].toTensor().numel() == 1 &&
            source.numel() <= kMostElements)
            return {index_copy_one, c10::maybe_wrap_dim(arguments[1].toInt(), target.dim()), {}};
    }
    return {};
}

} // namespace dtorch
