#include "mailbox.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>

namespace dtorch {
namespace {

constexpr uint32_t kSlots = 4;
constexpr size_t kHeaderBytes = 64 * 1024;
constexpr size_t kSlotBytes = 256 * 1024;              // the longest error report
constexpr size_t kChunkBytes = 64 * 1024;              // data goes in parts that stay in the cache
constexpr auto kSpin = std::chrono::microseconds(300); // waking a sleeper takes a good part of this

struct alignas(128) Counter {
    std::atomic<uint32_t> value, has_waiter;
};

} // namespace

struct Mailbox {
    alignas(128) volatile char absent; // set, from Python, by a sender that has no native runner
    uint32_t error_bytes[kSlots];
    Counter written, consumed;

    char* slot(uint32_t sequence) {
        return reinterpret_cast<char*>(this) + kHeaderBytes + sequence % kSlots * kSlotBytes;
    }
};

namespace {

void cpu_relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

void sleep_on(Counter& counter, uint32_t seen) {
    timespec timeout{0, 50'000'000}; // then look whether the runtime has stopped
    syscall(SYS_futex, &counter.value, FUTEX_WAIT, seen, &timeout, nullptr, 0);
}

void advance(Counter& counter) {
    counter.value.fetch_add(1);
    if (counter.has_waiter.load())
        syscall(SYS_futex, &counter.value, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

// Spins, then sleeps, until the counter differs from `seen`.
Status wait_for_change(Mailbox& mailbox, Counter& counter, uint32_t seen, WaitPolicy policy) {
    if (counter.value.load() != seen)
        return Status::done;
    for (auto end = std::chrono::steady_clock::now() + kSpin; std::chrono::steady_clock::now() < end;) {
        if (policy.cores_shared)
            sched_yield();
        else
            cpu_relax();
        if (counter.value.load() != seen)
            return Status::done;
    }
    counter.has_waiter.store(1);
    while (counter.value.load() == seen && !*policy.stopped && !mailbox.absent)
        sleep_on(counter, seen);
    counter.has_waiter.store(0);
    return counter.value.load() != seen ? Status::done
           : mailbox.absent             ? Status::peer_absent
                                        : Status::stopped;
}

template <typename Stored, typename Wide, typename Combine>
void reduce_with(const std::vector<const char*>& parts, char* target, size_t bytes, Combine combine) {
    constexpr size_t kBlock = 512;
    Wide total[kBlock];
    for (size_t start = 0, count = bytes / sizeof(Stored); start < count; start += kBlock) {
        const size_t length = std::min(kBlock, count - start);
        for (size_t k = 0; k < parts.size(); k++) {
            const Stored* part = reinterpret_cast<const Stored*>(parts[k]) + start;
            if (k == 0)
                std::copy_n(part, length, total);
            else
                for (size_t i = 0; i < length; i++)
                    total[i] = combine(total[i], static_cast<Wide>(part[i]));
        }
        std::copy_n(total, length, reinterpret_cast<Stored*>(target) + start);
    }
}

// As in torch, a NaN wins a maximum or a minimum.
template <typename Stored, typename Wide = Stored>
void reduce_as(Reduction reduction, const std::vector<const char*>& parts, char* target, size_t bytes) {
    if (reduction == Reduction::sum)
        reduce_with<Stored, Wide>(parts, target, bytes, [](Wide a, Wide b) { return a + b; });
    else
        reduce_with<Stored, Wide>(parts, target, bytes, [most = reduction == Reduction::max](Wide a, Wide b) {
            return b != b || (most ? a < b : b < a) ? b : a;
        });
}

void reduce(Element element, Reduction reduction, const std::vector<const char*>& parts, char* target,
            size_t bytes) {
    switch (parts.size() == 1 ? Element::other : element) {
    case Element::float32:
        return reduce_as<float>(reduction, parts, target, bytes);
    case Element::float64:
        return reduce_as<double>(reduction, parts, target, bytes);
    case Element::bfloat16:
        return reduce_as<c10::BFloat16, float>(reduction, parts, target, bytes);
    case Element::float16:
        return reduce_as<c10::Half, float>(reduction, parts, target, bytes);
    case Element::int32:
        return reduce_as<int32_t>(reduction, parts, target, bytes);
    case Element::int64:
        return reduce_as<int64_t>(reduction, parts, target, bytes);
    case Element::other:
        std::memcpy(target, parts[0], bytes);
    }
}

Status send_chunk(const Send& send, size_t start, WaitPolicy policy) {
    Mailbox& mailbox = *send.mailbox;
    const uint32_t sequence = mailbox.written.value.load(std::memory_order_relaxed);
    if (Status status = wait_for_change(mailbox, mailbox.consumed, sequence - kSlots, policy);
        status != Status::done)
        return status;
    const auto error_bytes = static_cast<uint32_t>(start ? 0 : std::min(kSlotBytes, send.error.size()));
    if (mailbox.error_bytes[sequence % kSlots] !=
        error_bytes) // a needless write would cost the reader a miss
        mailbox.error_bytes[sequence % kSlots] = error_bytes;
    if (send.error.empty())
        std::memcpy(mailbox.slot(sequence), send.data + start, std::min(kChunkBytes, send.bytes - start));
    else
        std::memcpy(mailbox.slot(sequence), send.error.data(), error_bytes);
    advance(mailbox.written);
    return Status::done;
}

} // namespace

// Each round writes a chunk for every receiver, then reads one from every sender, so no wait is circular.
Status exchange(const std::vector<Send>& sends, const std::vector<Receive>& receives, Element element,
                Reduction reduction, WaitPolicy policy, std::vector<std::string>& errors) {
    size_t longest = 0;
    for (const Send& send : sends)
        longest = std::max(longest, send.bytes);
    for (const Receive& receive : receives)
        longest = std::max(longest, receive.bytes);
    std::vector<const char*> parts;
    for (size_t start = 0; start < longest; start += kChunkBytes) {
        for (const Send& send : sends)
            if (start < send.bytes)
                if (Status status = send_chunk(send, start, policy); status != Status::done)
                    return status;
        for (const Receive& receive : receives) {
            if (start >= receive.bytes)
                continue;
            parts.clear();
            for (Mailbox* mailbox : *receive.senders) {
                if (!mailbox) {
                    parts.push_back(receive.target ? receive.own + start : nullptr);
                    continue;
                }
                const uint32_t sequence = mailbox->consumed.value.load(std::memory_order_relaxed);
                if (Status status = wait_for_change(*mailbox, mailbox->written, sequence, policy);
                    status != Status::done)
                    return status;
                parts.push_back(mailbox->slot(sequence));
                if (uint32_t length = mailbox->error_bytes[sequence % kSlots])
                    errors.emplace_back(mailbox->slot(sequence), length);
            }
            if (receive.target && errors.empty())
                reduce(element, reduction, parts, receive.target + start,
                       std::min(kChunkBytes, receive.bytes - start));
            for (Mailbox* mailbox : *receive.senders)
                if (mailbox)
                    advance(mailbox->consumed);
        }
    }
    return Status::done;
}

} // namespace dtorch
