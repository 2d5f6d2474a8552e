// Moving and reducing dense pieces between devices, through memory that each pair shares.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace dtorch {

// The start of a pair's memory. One device posts to it, and the other takes from it.
struct Mailbox;

enum class Element { float32, float64, bfloat16, float16, int32, int64, other };
enum class Reduction { sum, max, min };

struct Send {
    Mailbox* mailbox;
    const char* data;
    size_t bytes;
    std::string error; // if not empty, it goes in place of the data
};

// A piece of the result: what the senders hold, folded from the left.
struct Receive {
    const std::vector<Mailbox*>* senders; // null stands for this device, whose part is `own`
    const char* own;
    char* target; // null to discard what arrives
    size_t bytes;
};

struct Waiting {
    const volatile char* stopped;
    bool cores_shared;
};

enum class Ending { done, stopped, peer_absent };

// Every member must make the matching call. The errors that arrive are appended in the senders' order.
Ending exchange(const std::vector<Send>& sends, const std::vector<Receive>& receives, Element element,
                Reduction reduction, Waiting waiting, std::vector<std::string>& errors);

} // namespace dtorch
