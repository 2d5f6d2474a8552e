// Moving and reducing dense pieces between devices, through memory that each pair shares.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace dtorch {

// A single-producer, single-consumer ring buffer in memory that a sender and a receiver share.
struct Mailbox;

enum class Element { float32, float64, bfloat16, float16, int32, int64, other };
enum class Reduction { sum, max, min };

struct Send {
    Mailbox* mailbox;
    const char* data;
    size_t bytes;
    std::string error; // if not empty, it goes in place of the data
};

// A piece of the result: the senders' parts, reduced from left to right.
struct Receive {
    const std::vector<Mailbox*>* senders; // null stands for this device, whose part is `own`
    const char* own;
    char* target; // null to discard what arrives
    size_t bytes;
};

struct WaitPolicy {
    const volatile char* stopped;
    bool cores_shared;
};

enum class Status { done, stopped, peer_absent };

// Runs one phase of a collective. Every member must make the matching call.
// The errors that arrive are appended in the senders' order.
Status exchange(const std::vector<Send>& sends, const std::vector<Receive>& receives, Element element,
                Reduction reduction, WaitPolicy policy, std::vector<std::string>& errors);

} // namespace dtorch
