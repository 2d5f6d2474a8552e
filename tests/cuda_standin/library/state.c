// What all parts share.

enum { MAX_GPUS = 64, PAGE = 4096 };
#define MEMORY_BYTES (80L << 30)
#define ADD(counter, n) __sync_add_and_fetch(&(counter), (n))

// The counts of this process, read by dtorch_standin.counts().
long standin_launches, standin_graph_launches, standin_waits, standin_events, standin_nccl_calls,
    standin_nccl_bytes, standin_copies_to_device, standin_copies_to_host, standin_copies_on_device;

typedef struct Node {
    int (*run)(void*);
    void* data;
    struct Node* next;
} Node;
typedef struct {
    volatile int status;
    int device;
    unsigned long long id;
    Node *first, **end;
} Graph;
typedef struct {
    int device, priority;
    Graph* graph;
} Stream;
typedef struct {
    int device;
    double milliseconds;
    Graph* graph;
} Event;

static int first_pid;               // the process that started CUDA; its forked children cannot use it
static long contexts;               // a bit for each device that has a context
static Graph* capture_on[MAX_GPUS]; // each device's latest capture
static __thread int device, last_error, capture_mode;
static __thread Graph* own_capture; // the capture that this thread began
static __thread int in_operator;    // dtorch_standin.py will write the results of whatever is launched now

static int gpus(void) { return getenv("STANDIN_GPUS") ? atoi(getenv("STANDIN_GPUS")) : 1; }
static int fail(int error) { return last_error = error; }
static void make_context(void) { __sync_or_and_fetch(&contexts, 1L << device); }
static int is_made(Stream* stream) { return (size_t)stream > 2; } // 0, 1 and 2 name the default streams
static Graph* if_open(Graph* graph) { return graph && graph->status ? graph : NULL; }
static Graph* capture_of(Stream* stream) { return is_made(stream) ? if_open(stream->graph) : NULL; }

static int start(void) {
    if (!gpus())
        return fail(cudaErrorNoDevice);
    if (!first_pid)
        first_pid = getpid();
    return first_pid == getpid() ? 0 : fail(cudaErrorInitializationError);
}
#define START()                                                                                              \
    if (start())                                                                                             \
    return last_error

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void* copy_of(const void* data, size_t bytes) { return memcpy(malloc(bytes), data, bytes); }
