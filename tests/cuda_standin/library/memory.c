// Memory: a device pointer has bit 55 set, so host code that reads through one crashes, as on a GPU

#define DEVICE_BIT (1UL << 55)
static char* on_host(const void* pointer) { return (char*)((size_t)pointer & ~DEVICE_BIT); }

typedef struct Block {
    size_t bytes;
    struct Block* next;
} Block; // lies in the page before the memory
static Block* pinned;
static pthread_mutex_t pinned_lock = PTHREAD_MUTEX_INITIALIZER;
static Block* block_of(void* pointer) { return (Block*)(on_host(pointer) - PAGE); }

int cudaMemGetInfo(size_t* available, size_t* total) {
    *available = *total = MEMORY_BYTES;
    return 0;
}

int cudaMalloc(void** pointer, size_t bytes) {
    START();
    make_context();
    Block* block =
        mmap(0, PAGE + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (block == MAP_FAILED)
        return fail(cudaErrorMemoryAllocation);
    block->bytes = PAGE + bytes;
    *pointer = (void*)(((size_t)block + PAGE) | DEVICE_BIT);
    return 0;
}

int cudaFree(void* pointer) {
    if (pointer)
        munmap(block_of(pointer), block_of(pointer)->bytes);
    return 0;
}

int cudaHostAlloc(void** pointer, size_t bytes, int flags) {
    if (cudaMalloc(pointer, bytes))
        return last_error;
    *pointer = on_host(*pointer);
    pthread_mutex_lock(&pinned_lock);
    block_of(*pointer)->next = pinned;
    pinned = block_of(*pointer);
    pthread_mutex_unlock(&pinned_lock);
    return 0;
}

int cudaFreeHost(void* pointer) {
    pthread_mutex_lock(&pinned_lock);
    for (Block** link = &pinned; *link; link = &(*link)->next)
        if (*link == block_of(pointer)) {
            *link = (*link)->next;
            break;
        }
    pthread_mutex_unlock(&pinned_lock);
    return cudaFree(pointer);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* pointer) {
    memset(attributes, 0, sizeof *attributes);
    pthread_mutex_lock(&pinned_lock);
    for (Block* block = pinned; block; block = block->next)
        if ((size_t)pointer - (size_t)block < block->bytes)
            attributes->type = cudaMemoryTypeHost;
    pthread_mutex_unlock(&pinned_lock);
    return 0;
}

int cuPointerGetAttribute(void** value, int which, void* pointer) {
    *value = pointer;
    return 0;
}

typedef struct {
    void* to;
    const void* from;
    int byte;
    size_t bytes;
} Write; // with no source, a fill

static int run_write(void* data) {
    Write* write = data;
    if (write->from)
        memmove(on_host(write->to), on_host(write->from), write->bytes);
    else
        memset(on_host(write->to), write->byte, write->bytes);
    return 0;
}

// An operator's own copies are not recorded: dtorch_standin.py records its whole result.
static int submit_write(Write write, Stream* stream) {
    Graph* graph = capture_of(stream);
    if (!graph)
        return run_write(&write);
    return in_operator ? 0 : record(graph, run_write, copy_of(&write, sizeof write));
}

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, Stream* stream) {
    long* counter = kind == cudaMemcpyHostToDevice   ? &standin_copies_to_device
                    : kind == cudaMemcpyDeviceToHost ? &standin_copies_to_host
                                                     : &standin_copies_on_device;
    if (!capture_of(stream))
        ADD(*counter, 1);
    return submit_write((Write){to, from, 0, bytes}, stream);
}

int cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                        Stream* stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

int cudaMemsetAsync(void* to, int byte, size_t bytes, Stream* stream) {
    return submit_write((Write){to, NULL, byte, bytes}, stream);
}

int cudaMemcpy(void* to, const void* from, size_t n, int kind) {
    return cudaMemcpyAsync(to, from, n, kind, NULL);
}
int cudaMemset(void* to, int byte, size_t bytes) { return cudaMemsetAsync(to, byte, bytes, NULL); }
