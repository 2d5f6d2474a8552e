// One device's part in a collective: from its shard to dense pieces, and from those to its new shard.
#pragma once

#include <ATen/EmptyTensor.h>

#include <vector>

#include "lowering.h"
#include "mailbox.h"
#include "python.h"

namespace dtorch {

// A block of a shard. Its dims are listed in the order in which it travels, outermost first.
struct Block {
    std::vector<int64_t> dims, starts, sizes;

    explicit Block(PyObject* fields)
        : dims(integers(items(fields).at(0))), starts(integers(items(fields).at(1))),
          sizes(integers(items(fields).at(2))) {}

    size_t bytes(c10::ScalarType dtype) const {
        return c10::multiply_integers(sizes) * c10::elementSize(dtype);
    }

    at::Tensor of(const at::Tensor& shard) const {
        c10::DimVector strides;
        int64_t offset = 0;
        for (size_t k = 0; k < dims.size(); k++) {
            TORCH_CHECK(starts[k] + sizes[k] <= shard.size(dims[k]), "a shard is smaller than was inferred");
            strides.push_back(shard.stride(dims[k]));
            offset += starts[k] * strides.back();
        }
        return view_of(shard, sizes, strides, offset);
    }
};

// One exchange with the peers, parsed from the tuple that _collectives.py gives.
struct Phase {
    struct Outgoing {
        Block block;
        std::vector<Mailbox*> receivers;
    };
    struct Route {
        Block source, target;
        std::vector<Mailbox*> senders;
        bool reads_own;
    };

    c10::ScalarType dtype;
    Reduction reduction;
    bool zeroed;
    std::vector<int64_t> sizes, strides;
    std::vector<Outgoing> outgoing;
    std::vector<Route> routes;

    explicit Phase(c10::ArrayRef<PyObject*> fields)
        : dtype(tensor_of(fields.at(0)).scalar_type()),
          reduction(static_cast<Reduction>(integer(fields.at(1)))), zeroed(integer(fields.at(2))),
          sizes(integers(fields.at(3))), strides(integers(fields.at(4))) {
        for (PyObject* each : items(fields.at(5)))
            outgoing.push_back({Block(items(each).at(0)), mailboxes(items(each).at(1))});
        for (PyObject* each : items(fields.at(6))) {
            auto senders = mailboxes(items(each).at(2));
            const bool reads_own = std::count(senders.begin(), senders.end(), nullptr);
            routes.push_back({Block(items(each).at(0)), Block(items(each).at(1)), senders, reads_own});
        }
    }

    Element element() const {
        switch (dtype) {
        case c10::kFloat:
            return Element::float32;
        case c10::kDouble:
            return Element::float64;
        case c10::kBFloat16:
            return Element::bfloat16;
        case c10::kHalf:
            return Element::float16;
        case c10::kInt:
            return Element::int32;
        case c10::kLong:
            return Element::int64;
        default:
            return Element::other;
        }
    }

private:
    static std::vector<Mailbox*> mailboxes(PyObject* buffers) {
        std::vector<Mailbox*> found;
        for (PyObject* buffer : items(buffers))
            found.push_back(buffer == Py_None ? nullptr : reinterpret_cast<Mailbox*>(address(buffer)));
        return found;
    }
};

// The buffers of one run of a Phase. Unless `prepare` succeeds, no data is sent and what arrives is
// discarded.
struct PhaseBuffers {
    const Phase& phase;
    std::vector<Send> sends;
    std::vector<Receive> receives;
    at::Tensor result;

    explicit PhaseBuffers(const Phase& phase) : phase(phase) {
        for (const auto& [block, receivers] : phase.outgoing)
            for (Mailbox* mailbox : receivers)
                sends.push_back({mailbox, nullptr, block.bytes(phase.dtype), {}});
        for (const auto& route : phase.routes)
            receives.push_back({&route.senders, nullptr, nullptr, route.target.bytes(phase.dtype)});
    }

    // Cuts the pieces and allocates the result. `shard` is undefined if it has failed and the result does not
    // depend on it.
    void prepare(const at::Tensor& shard) {
        auto send = sends.begin();
        for (const auto& [block, receivers] : phase.outgoing) {
            const char* data = shard.defined() ? dense(block.of(shard)) : nullptr;
            for (size_t k = 0; k < receivers.size(); k++)
                (send++)->data = data;
        }
        at::Tensor made(at::detail::empty_strided_cpu(phase.sizes, phase.strides, phase.dtype));
        if (phase.zeroed)
            made.zero_();
        std::vector<Receive> ready = receives;
        for (size_t k = 0; k < ready.size(); k++) {
            at::Tensor target = phase.routes[k].target.of(made);
            if (!target.is_contiguous()) {
                scattered_.emplace_back(target, at::detail::empty_cpu(target.sizes(), phase.dtype));
                target = scattered_.back().second;
            }
            ready[k].own = phase.routes[k].reads_own ? dense(phase.routes[k].source.of(shard)) : nullptr;
            ready[k].target = static_cast<char*>(target.data_ptr());
        }
        receives = std::move(ready), result = made;
    }

    void finish() {
        for (const auto& [target, piece] : scattered_)
            target.copy_(piece);
    }

private:
    const char* dense(at::Tensor piece) {
        // A weight may be held in a narrower type.
        if (!piece.is_contiguous() || piece.scalar_type() != phase.dtype || piece.is_conj() ||
            piece.is_neg()) {
            pieces_.emplace_back(at::detail::empty_cpu(piece.sizes(), phase.dtype));
            piece = pieces_.back().copy_(piece);
        }
        return static_cast<const char*>(piece.const_data_ptr());
    }

    std::vector<at::Tensor> pieces_;
    std::vector<std::pair<at::Tensor, at::Tensor>> scattered_;
};

} // namespace dtorch
