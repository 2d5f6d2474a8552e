// Scaled dot-product attention, by blocks of queries and of keys with an online softmax.
// The query heads that share a KV head are rows of one product, so keys and values are read once for them
// all. Over pages, a query's bits depend neither on where they lie nor on the other queries.
#pragma once

#include "gemm.h"

namespace dtorch::kernels {

// One thread's state. Row r of a KV head is query r / group of the head r % group among those that share it.
class FlashAttention {
public:
    static constexpr int64_t block_rows = 8 * tile_rows, block_keys = 256;

    explicit FlashAttention(const Attention& a)
        : a_(a), group_(a.heads / a.kv_heads), all_rows_(group_ * a.queries), paged_(a.pages.table),
          packs_(all_rows_ > gemv_rows || (paged_ && a.pages.position_strides[1])),
          height_(min(block_rows, all_rows_)), padded_keys_(round_up(a.keys, panel_width)),
          width_(round_up(a.value_depth, panel_width)), skips_(a.skip_masked && a.mask.at.data),
          q_(height_ * a.depth), scores_(height_ * block_keys), out_(height_ * width_),
          packed_(packs_ ? padded_keys_ * (a.depth + width_) : 0), flags_(skips_ ? divide_up(a.keys, 4) : 0) {
    }

    // Computes one block of rows of a KV head, which is counted through all of the batch.
    void run(int64_t kv_head, int64_t block) {
        if (kv_head != kv_head_) {
            kv_head_ = kv_head;
            reads_later_ = a_.is_causal && !skips_ && !has_finite_values();
            if (packs_)
                pack_head();
        }
        top_ = block * block_rows, rows_ = min(block_rows, all_rows_ - top_);
        for (int64_t row = 0; row < rows_; row++) {
            widen(row_of(a_.q, top_ + row), a_.q.strides[3], a_.depth, q_.data() + row * a_.depth);
            row_max_[row] = -infinity, row_sum_[row] = 0;
        }
        std::memset(out_.data(), 0, rows_ * width_ * sizeof(float));
        const int64_t end = find_visible(top_, rows_);
        if (packs_) {
            for (int64_t key = first_visible(end, panel_width); key < end; key += block_keys)
                attend_packed(key, min(block_keys, end - key));
        } else {
            for (int64_t key = first_visible(end, 1), stop; key < end; key = next(stop, end, true)) {
                stop = next(key, min(key + block_keys, end), false);
                attend_in_place(key, stop - key);
            }
        }
        for (int64_t row = 0; row < rows_; row++) {
            float* out = out_.data() + row * width_;
            scale_row(out, row_sum_[row] == 0 ? 1 : 1 / row_sum_[row]); // a row that sees no key gives zeros
            narrow(out, a_.value_depth, row_of(a_.out, top_ + row));
        }
    }

private:
    Pointer row_of(const Heads& x, int64_t row) const {
        const int64_t batch = kv_head_ / a_.kv_heads, head = kv_head_ % a_.kv_heads * group_ + row % group_;
        return x.at + (batch * x.strides[0] + head * x.strides[1] + row / group_ * x.strides[2]);
    }

    Pointer key_of(const Heads& x, int64_t key) const {
        const int64_t batch = kv_head_ / a_.kv_heads, head = kv_head_ % a_.kv_heads;
        const Pages& p = a_.pages;
        if (paged_)
            key = p.table[batch * p.table_stride + key / p.size] * p.size + key % p.size;
        return x.at + (batch / p.rows_per_pool * x.strides[0] + head * x.strides[1] + key * x.strides[2]);
    }

    // Calls f(offset, count) for each part of these keys that lies together.
    template <class F>
    void each_run(int64_t key, int64_t count, F f) const {
        for (int64_t at = 0, run; at < count; at += run) {
            run = paged_ ? min(count - at, a_.pages.size - (key + at) % a_.pages.size) : count;
            f(at, run);
        }
    }

    // The end of the keys that a row sees, unless a mask hides them.
    int64_t end_for(int64_t row) const {
        const Pages& p = a_.pages;
        if (!paged_)
            return a_.is_causal ? row / group_ + 1 : a_.keys;
        return p.positions[kv_head_ / a_.kv_heads * p.position_strides[0] +
                           row / group_ * p.position_strides[1]] +
               1;
    }

    // Where the first block of keys starts. Paged ones start at fixed places, whichever rows there are.
    int64_t first_visible(int64_t end, int64_t multiple) const {
        return paged_ ? oldest_ / block_keys * block_keys : next(0, end, true) / multiple * multiple;
    }

    bool has_finite_values() {
        Floats zeros{};
        for (int64_t key = 0; key < a_.keys; key++) {
            std::memset(out_.data(), 0, width_ * sizeof(float));
            widen(key_of(a_.v, key), 1, a_.value_depth, out_.data());
            for (int64_t at = 0; at < a_.value_depth; at += lanes)
                zeros += load(out_.data() + at) * 0.0f;
        }
        return sum(zeros) == 0;
    }

    uint8_t* visible() const { return reinterpret_cast<uint8_t*>(flags_.data()); }

    // The first key in [key, end) that is visible, or that is not. `end` if there is none.
    int64_t next(int64_t key, int64_t end, bool is_visible) const {
        if (!skips_)
            return is_visible ? key : end;
        const void* found = std::memchr(visible() + key, is_visible, end - key);
        return found ? static_cast<const uint8_t*>(found) - visible() : end;
    }

    // Flags the keys that any of these rows sees, and returns the end of the last.
    int64_t find_visible(int64_t top, int64_t rows) {
        int64_t end = min(a_.keys, end_for(top + rows - 1));
        if (paged_) {
            oldest_ = end;
            for (int64_t row = top; row < top + rows; row++)
                end = max(end, end_for(row)), oldest_ = min(oldest_, max(0, end_for(row) - a_.pages.window));
        }
        if (!skips_)
            return reads_later_ ? min(a_.keys, round_up(end, torch_tile)) : end;
        typedef uint8_t Bytes __attribute__((vector_size(16)));
        uint8_t* flags = visible();
        std::memset(flags, 0, end);
        const int64_t stride = a_.mask.strides[3];
        const void* previous = nullptr;
        for (int64_t row = top; row < top + rows; row++) {
            const Pointer mask = row_of(a_.mask, row);
            if (std::exchange(previous, mask.data) == mask.data)
                continue;
            if (mask.type == Type::boolean) {
                const uint8_t* allowed = static_cast<const uint8_t*>(mask.data);
                int64_t key = 0;
                for (; stride == 1 && key + 16 <= end; key += 16) {
                    const Bytes any =
                        bytes_as<Bytes>(flags + key) | ((Bytes)(bytes_as<Bytes>(allowed + key) != 0) & 1);
                    std::memcpy(flags + key, &any, sizeof any);
                }
                for (; key < end; key++)
                    flags[key] |= allowed[key * stride] != 0;
                continue;
            }
            for (int64_t key = 0; key < end; key += block_keys) {
                const int64_t count = min(block_keys, end - key);
                const float* added = as_floats(mask + key * stride, stride, count, addend_);
                for (int64_t i = 0; i < count; i++)
                    flags[key + i] |= added[i] != -infinity;
            }
        }
        while (end >= 8 && !bytes_as<uint64_t>(flags + end - 8))
            end -= 8;
        while (end > 0 && !flags[end - 1])
            end--;
        return end;
    }

    float* key_panel(int64_t key) const { return packed_.data() + key * a_.depth; }
    float* value_panel(int64_t column) const { return packed_.data() + padded_keys_ * (a_.depth + column); }

    // Packs the keys and values that any row sees. The others become zeros.
    void pack_head() {
        const int64_t end = find_visible(0, all_rows_);
        for (int64_t key = first_visible(end, panel_width); key < end; key += panel_width) {
            const int64_t stop = min(key + panel_width, end);
            if (next(key, stop, false) == stop) {
                each_run(key, stop - key, [&](int64_t at, int64_t run) {
                    pack({key_of(a_.k, key + at), 1, a_.k.strides[2]}, a_.depth, run, key_panel(key) + at,
                         panel_width);
                    pack_values(key + at, run);
                });
                continue;
            }
            const Scratch some(panel_width * a_.depth);
            std::memset(some.data(), 0, panel_width * a_.depth * sizeof(float));
            for (int64_t column = 0; column < width_; column += panel_width)
                std::memset(value_panel(column) + key * panel_width, 0,
                            panel_width * panel_width * sizeof(float));
            for (int64_t i = key; i < stop; i++)
                if (visible()[i]) {
                    widen(key_of(a_.k, i), 1, a_.depth, some.data() + (i - key) * a_.depth);
                    pack_values(i, 1);
                }
            pack({{some.data()}, 1, a_.depth}, a_.depth, panel_width, key_panel(key), panel_width);
        }
    }

    void pack_values(int64_t key, int64_t count) {
        for (int64_t column = 0; column < width_; column += panel_width)
            pack({key_of(a_.v, key) + column, a_.v.strides[2], 1}, count,
                 min(panel_width, a_.value_depth - column), value_panel(column) + key * panel_width,
                 panel_width);
    }

    void attend_in_place(int64_t key, int64_t count) {
        const Rows<float> scores{scores_.data(), block_keys};
        each_run(key, count, [&](int64_t at, int64_t run) {
            dot_products({q_.data(), a_.depth}, rows_, key_of(a_.k, key + at), a_.k.strides[2], run, a_.depth,
                         scores.from(0, at));
        });
        update_softmax(key, count);
        each_run(key, count, [&](int64_t at, int64_t run) {
            add_products(scores.from(0, at), rows_, key_of(a_.v, key + at), a_.v.strides[2], a_.value_depth,
                         run, {out_.data(), width_});
        });
    }

    void attend_packed(int64_t key, int64_t count) {
        const Rows<float> scores{scores_.data(), block_keys}, out{out_.data(), width_};
        for (int64_t at = 0; at < count; at += panel_width)
            multiply_panel({q_.data(), a_.depth}, rows_, key_panel(key + at), min(panel_width, count - at),
                           a_.depth, {}, scores.from(0, at));
        update_softmax(key, count);
        for (int64_t at = 0; at < width_; at += panel_width)
            multiply_panel(scores, rows_, value_panel(at) + key * panel_width,
                           min(panel_width, a_.value_depth - at), count, out.from(0, at), out.from(0, at));
    }

    // Part of a row of the mask as what it adds to the scores, in `addend_`.
    void read_mask(Pointer mask, int64_t count) {
        const int64_t stride = a_.mask.strides[3];
        store(addend_ + (count - 1) / lanes * lanes, Floats{});
        if (mask.type != Type::boolean)
            return widen(mask, stride, count, addend_);
        const uint8_t* allowed = static_cast<const uint8_t*>(mask.data);
        int64_t at = 0;
        for (; stride == 1 && at + lanes <= count; at += lanes)
            store(addend_ + at, load_bytes(allowed + at) != 0 ? Floats{} : splat(-infinity));
        for (; at < count; at++)
            addend_[at] = allowed[at * stride] ? 0 : -infinity;
    }

    // One step of the online softmax: turns scores into weights, relative to each row's highest score so far,
    // and rescales what is summed.
    void update_softmax(int64_t key, int64_t count) {
        const Floats scale = splat(a_.scale), hidden = splat(-infinity);
        const bool masked = a_.mask.at.data, skips = skips_;
        const void* previous = nullptr;
        for (int64_t row = 0; row < rows_; row++) {
            if (masked) {
                const Pointer mask = row_of(a_.mask, top_ + row) + key * a_.mask.strides[3];
                if (std::exchange(previous, mask.data) != mask.data)
                    read_mask(mask, count);
            }
            float* scores = scores_.data() + row * block_keys;
            const int64_t end = end_for(top_ + row) - key, seen = max(0, min(count, end));
            const int64_t too_old = paged_ ? min(count, end - a_.pages.window) : 0;
            Floats high = splat(row_max_[row]);
            for (int64_t at = 0; at < count; at += lanes) {
                Floats score = load(scores + at);
                if (at + lanes > seen)
                    score = lane_numbers() < static_cast<int32_t>(seen - at) ? score * scale : hidden;
                else
                    score *= scale;
                if (at < too_old)
                    score = lane_numbers() < static_cast<int32_t>(too_old - at) ? hidden : score;
                if (masked) {
                    const Floats added = load(addend_ + at);
                    score = skips ? (added == hidden ? hidden : score + added) : score + added;
                }
                store(scores + at, score);
                high = larger(high, score);
            }
            const float highest = largest(high), base = highest == -infinity ? 0 : highest;
            Floats total{};
            for (int64_t at = 0; at < count; at += lanes) {
                const Floats weight = exponential(load(scores + at) - base);
                store(scores + at, weight);
                total += weight;
            }
            if (highest != row_max_[row] && row_max_[row] != -infinity) {
                const float factor = exponential(splat(row_max_[row] - base))[0];
                scale_row(out_.data() + row * width_, factor);
                row_sum_[row] *= factor;
            }
            row_max_[row] = highest, row_sum_[row] += sum(total);
        }
    }

    void scale_row(float* row, float factor) const {
        for (int64_t at = 0; at < a_.value_depth; at += lanes)
            store(row + at, load(row + at) * factor);
    }

    const Attention& a_;
    const int64_t group_, all_rows_;
    const bool paged_;
    const bool packs_; // whether there are enough rows to pay for packing the keys and values
    const int64_t height_, padded_keys_, width_;
    const bool skips_;
    // torch weighs the later values of a query's tile by zero, which shows only if one is not finite.
    static constexpr int64_t torch_tile = 512;
    bool reads_later_ = false;
    int64_t kv_head_ = -1, top_ = 0, rows_ = 0, oldest_ = 0;
    float row_max_[block_rows], row_sum_[block_rows], addend_[block_keys];
    const Scratch q_, scores_, out_, packed_, flags_;
};

inline void attention(const Attention& a, Parallel parallel) {
    const int64_t rows = a.heads / a.kv_heads * a.queries,
                  blocks = divide_up(rows, FlashAttention::block_rows);
    const int64_t work = min(rows, FlashAttention::block_rows) * a.keys * (a.depth + a.value_depth);
    parallel_for(parallel, a.batch * a.kv_heads * blocks, work, [&](int64_t begin, int64_t end) {
        FlashAttention flash(a);
        for (int64_t item = begin; item < end; item++) {
            const int64_t turn = item % blocks; // early and late blocks alternate, to even out causal work
            flash.run(item / blocks, turn % 2 ? blocks - 1 - turn / 2 : turn / 2);
        }
    });
}

} // namespace dtorch::kernels
