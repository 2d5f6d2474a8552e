// Huge pages for the tensors that a device makes while it runs a Program.
//
// malloc hands a large block back to the system when it is freed, so each step would fault its activations
// and gradients in again. With small pages that takes ten times as long as writing them.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

namespace dtorch {

// A best-fit allocator over regions of huge pages. Free pages go back to the system, except the latest few.
class PagePool {
public:
    static constexpr size_t kLeastBytes = 256 << 10;

    // Never destroyed, since tensors may be freed while the process exits.
    static PagePool& instance() {
        static PagePool* pool = [] {
            const auto unlock = [] { instance().mutex_.unlock(); };
            pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
            return new PagePool;
        }();
        return *pool;
    }

    // Null if the system has no memory to give.
    void* take(size_t bytes) {
        bytes = round_up(bytes, kLine) + kLine; // the gap keeps equal tensors out of the same cache sets
        const std::lock_guard lock(mutex_);
        if (by_size_.lower_bound({bytes, 0}) == by_size_.end() && !grow(bytes))
            return nullptr;
        const auto [size, start] = *by_size_.lower_bound({bytes, 0});
        remove_free(start, size);
        if (size > bytes)
            add_free(start + bytes, size - bytes);
        taken_[start] = bytes;
        kept_ -= std::min(kept_, bytes);
        return reinterpret_cast<void*>(start);
    }

    // False if the block is not the pool's.
    bool give(void* block) {
        const std::lock_guard lock(mutex_);
        const auto found = taken_.find(reinterpret_cast<uintptr_t>(block));
        if (found == taken_.end())
            return false;
        auto [start, size] = std::pair<uintptr_t, size_t>(*found);
        taken_.erase(found);
        kept_ += size;
        if (const auto next = by_start_.find(start + size); next != by_start_.end())
            size += remove_free(next->first, next->second);
        if (auto before = by_start_.lower_bound(start); before != by_start_.begin())
            if (const auto [first, length] = *--before; first + length == start)
                start = first, size += remove_free(first, length);
        add_free(start, size);
        if (kept_ > kMostKeptBytes)
            release();
        return true;
    }

private:
    static constexpr size_t kLine = 64, kPage = 2 << 20, kRegionBytes = 128 << 20, kMostKeptBytes = 16 << 20;

    static size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

    void add_free(uintptr_t start, size_t size) {
        by_start_[start] = size;
        by_size_.insert({size, start});
    }

    size_t remove_free(uintptr_t start, size_t size) {
        by_start_.erase(start);
        by_size_.erase({size, start});
        return size;
    }

    // A region starts inside its mapping, so that no free range joins two regions.
    bool grow(size_t bytes) {
        const size_t size = std::max(kRegionBytes, round_up(bytes, kPage));
        void* mapping =
            mmap(nullptr, size + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (mapping == MAP_FAILED)
            return false;
#ifdef MADV_HUGEPAGE
        madvise(mapping, size + kPage, MADV_HUGEPAGE);
#endif
        const uintptr_t start = round_up(reinterpret_cast<uintptr_t>(mapping) + 1, kPage);
        regions_[start] = {mapping, size};
        add_free(start, size);
        return true;
    }

    // Unmaps the empty regions, and drops the whole pages of the other free ranges.
    void release() {
        kept_ = 0;
        for (auto range = by_size_.lower_bound({kPage, 0}); range != by_size_.end();) {
            const auto [size, start] = *range++;
            const auto region = regions_.find(start);
            const uintptr_t first = round_up(start, kPage), end = (start + size) / kPage * kPage;
            if (region != regions_.end() && region->second.second == size) {
                munmap(region->second.first, size + kPage);
                regions_.erase(region);
                remove_free(start, size);
            } else if (first < end) {
                madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
            }
        }
    }

    std::mutex mutex_;
    std::map<uintptr_t, size_t> by_start_; // the free ranges
    std::set<std::pair<size_t, uintptr_t>> by_size_;
    std::unordered_map<uintptr_t, size_t> taken_;
    std::map<uintptr_t, std::pair<void*, size_t>> regions_; // by start: the mapping, and the size
    size_t kept_ = 0;                                       // about how many free bytes are still in memory
};

// Takes the place of torch's CPU allocator, and leaves it all but the large tensors made inside a `Scope`.
class DeviceAllocator final : public c10::Allocator {
public:
    struct Scope {
        const bool outer = std::exchange(active_, true);
        ~Scope() { active_ = outer; }
    };

    static void install() {
        torchs_ = c10::GetCPUAllocator();
        if (torchs_ == c10::GetDefaultCPUAllocator()) // or the program has chosen its own
            c10::SetCPUAllocator(new DeviceAllocator);
    }

    c10::DataPtr allocate(size_t bytes) override {
        const bool pooled = active_ && bytes >= PagePool::kLeastBytes && bytes < size_t{1} << 60;
        if (void* block = pooled ? PagePool::instance().take(bytes) : nullptr)
            return {block, block, &deallocate, c10::Device(c10::kCPU)};
        return torchs_->allocate(bytes);
    }

    c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }

    void copy_data(void* target, const void* source, size_t bytes) const override {
        default_copy_data(target, source, bytes);
    }

private:
    static void deallocate(void* block) {
        if (!PagePool::instance().give(block))
            torchs_->raw_deallocate(block);
    }

    static inline thread_local bool active_ = false;
    static inline c10::Allocator* torchs_ = nullptr;
};

} // namespace dtorch
