// ---- NCCL's messages: a file each in STANDIN_MESSAGES, numbered for each pair of ranks

enum { NCCL_SYSTEM_ERROR = 2, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE = 5 };
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8_E4, FLOAT8_E5 };
enum { SUM, PRODUCT, MAX, MIN };
enum { SEND, RECEIVE, ALL_TO_ALL, ALL_GATHER, BROADCAST, ALL_REDUCE, REDUCE_SCATTER };
static const int WIDTH[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

typedef struct {
    char text[128];
} UniqueId;
typedef struct {
    UniqueId id;
    int size, rank, sent[2][MAX_GPUS], taken[2][MAX_GPUS];
    volatile int aborted;
} Comm;
// `count` is that of one message, and `peer` is also a broadcast's root.
typedef struct {
    int kind;
    const void* from;
    void* to;
    size_t count;
    int type, op, peer;
    Comm* comm;
} Call;
typedef struct {
    long kind, bytes, op;
} Header; // what the two ends must agree on

static size_t bytes_of(Call* call) { return call->count * WIDTH[call->type]; }
static int is_collective(Call* call) { return call->kind > RECEIVE; }
static Header header_of(Call* call) {
    return (Header){is_collective(call) ? call->kind : SEND, bytes_of(call), call->op};
}

static void name_message(char* path, Call* call, int sender, int receiver, int number) {
    snprintf(path, PATH_MAX, "%s/%s.%d.%d.%d.%d", getenv("STANDIN_MESSAGES"), call->comm->id.text,
             is_collective(call), sender, receiver, number);
}

static int post(Call* call, int peer, const char* data) {
    char path[PATH_MAX], draft[PATH_MAX + 1];
    name_message(path, call, call->comm->rank, peer, call->comm->sent[is_collective(call)][peer]++);
    sprintf(draft, "%s~", path);
    FILE* file = fopen(draft, "w");
    if (!file)
        return NCCL_SYSTEM_ERROR;
    Header header = header_of(call);
    int whole =
        fwrite(&header, sizeof header, 1, file) && fwrite(data, 1, header.bytes, file) == header.bytes;
    return fclose(file) || !whole || rename(draft, path) ? NCCL_SYSTEM_ERROR : 0;
}

static int take(Call* call, int peer, char* data) {
    char path[PATH_MAX];
    name_message(path, call, peer, call->comm->rank, call->comm->taken[is_collective(call)][peer]++);
    FILE* file;
    while (!(file = fopen(path, "r"))) {
        if (call->comm->aborted || access(getenv("STANDIN_MESSAGES"), F_OK))
            return NCCL_SYSTEM_ERROR;
        usleep(500);
    }
    Header theirs, ours = header_of(call);
    int agreed = fread(&theirs, sizeof theirs, 1, file) && !memcmp(&theirs, &ours, sizeof ours) &&
                 fread(data, 1, ours.bytes, file) == ours.bytes;
    fclose(file);
    unlink(path);
    if (!agreed)
        fprintf(stderr, "stand-in: NCCL ranks %d and %d made different calls\n", peer, call->comm->rank);
    return agreed ? 0 : NCCL_INVALID_USAGE;
}

// ---- NCCL's reductions: in order of rank, rounded at each step

typedef union {
    float value;
    uint32_t bits;
} Float;
static float from_bfloat16(uint16_t bits) { return (Float){.bits = (uint32_t)bits << 16}.value; }

static uint16_t to_bfloat16(float value) {
    uint32_t bits = (Float){value}.bits;
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#define COMBINE(Stored, Wide, load, store)                                                                   \
    for (size_t k = 0; k < call->count; k++) {                                                               \
        Wide a = load(((Stored*)total)[k]), b = load(((Stored*)part)[k]);                                    \
        ((Stored*)total)[k] = store(call->op == SUM ? a + b : (call->op == MAX) == (a > b) ? a : b);         \
    }                                                                                                        \
    break

static void combine(Call* call, char* total, char* part) {
    switch (call->type) {
    case INT8:
        COMBINE(int8_t, int, , );
    case UINT8:
        COMBINE(uint8_t, int, , );
    case INT32:
        COMBINE(int32_t, int32_t, , );
    case UINT32:
        COMBINE(uint32_t, uint32_t, , );
    case INT64:
        COMBINE(int64_t, int64_t, , );
    case UINT64:
        COMBINE(uint64_t, uint64_t, , );
    case FLOAT16:
        COMBINE(_Float16, float, , );
    case FLOAT32:
        COMBINE(float, float, , );
    case FLOAT64:
        COMBINE(double, double, , );
    case BFLOAT16:
        COMBINE(uint16_t, float, from_bfloat16, to_bfloat16);
    }
}

// ---- NCCL's calls: a group first posts all that it sends, then waits for all that it receives

// What this rank would send to others, were the collectives rings. The files hold more.
static long ring_bytes(Call* call) {
    long bytes = bytes_of(call), size = call->comm->size, rank = call->comm->rank;
    switch (call->kind) {
    case SEND:
        return call->peer == rank ? 0 : bytes;
    case RECEIVE:
        return 0;
    case BROADCAST:
        return (rank + 1) % size == call->peer ? 0 : bytes;
    case ALL_REDUCE:
        return 2 * (size - 1) * bytes / size;
    default:
        return (size - 1) * bytes;
    }
}

static int post_all(Call* call) {
    ADD(standin_nccl_bytes, ring_bytes(call));
    if (call->kind == SEND)
        return post(call, call->peer, on_host(call->from));
    if (call->kind == RECEIVE || (call->kind == BROADCAST && call->peer != call->comm->rank))
        return 0;
    size_t step = call->kind == ALL_TO_ALL || call->kind == REDUCE_SCATTER ? bytes_of(call) : 0;
    int error = 0;
    for (int peer = 0; peer < call->comm->size && !error; peer++)
        error = post(call, peer, on_host(call->from) + peer * step);
    return error;
}

static int take_all(Call* call) {
    char* to = on_host(call->to);
    if (call->kind == SEND)
        return 0;
    if (call->kind == RECEIVE || call->kind == BROADCAST)
        return take(call, call->peer, to);
    int reduces = call->kind >= ALL_REDUCE, error = take(call, 0, to);
    char* part = reduces ? malloc(bytes_of(call)) : NULL;
    for (int peer = 1; peer < call->comm->size && !error; peer++) {
        error = take(call, peer, reduces ? part : to + peer * bytes_of(call));
        if (reduces && !error)
            combine(call, to, part);
    }
    free(part);
    return error;
}

typedef struct {
    int length;
    Call calls[];
} Group;
static __thread Group* group;
static __thread Stream* group_stream;
static __thread int group_depth;

static int run_group(void* data) {
    Group* calls = data;
    int error = 0;
    for (int k = 0; k < calls->length && !error; k++)
        error = post_all(&calls->calls[k]);
    for (int k = 0; k < calls->length && !error; k++)
        error = take_all(&calls->calls[k]);
    return error;
}

int ncclGroupStart(void) {
    group_depth++;
    return 0;
}

int ncclGroupEnd(void) {
    if (--group_depth || !group)
        return 0;
    Group* calls = group;
    group = NULL;
    if (capture_of(group_stream))
        return record(capture_of(group_stream), run_group, calls);
    ADD(standin_nccl_calls, 1);
    int error = run_group(calls);
    free(calls);
    return error;
}

static int submit(Call call, Stream* stream) {
    int known = (call.op == SUM || call.op == MAX || call.op == MIN) && call.type <= BFLOAT16;
    if (call.kind >= ALL_REDUCE && !known)
        return NCCL_INVALID_ARGUMENT;
    ncclGroupStart();
    int length = group ? group->length : 0;
    group = realloc(group, sizeof(Group) + (length + 1) * sizeof(Call));
    group->calls[length] = call;
    group->length = length + 1;
    group_stream = stream;
    return ncclGroupEnd();
}

int ncclSend(const void* from, size_t count, int type, int peer, Comm* comm, Stream* stream) {
    return submit((Call){SEND, from, NULL, count, type, .peer = peer, comm}, stream);
}

int ncclRecv(void* to, size_t count, int type, int peer, Comm* comm, Stream* stream) {
    return submit((Call){RECEIVE, NULL, to, count, type, .peer = peer, comm}, stream);
}

int ncclAlltoAll(const void* from, void* to, size_t count, int type, Comm* comm, Stream* stream) {
    return submit((Call){ALL_TO_ALL, from, to, count, type, .comm = comm}, stream);
}

int ncclAllGather(const void* from, void* to, size_t count, int type, Comm* comm, Stream* stream) {
    return submit((Call){ALL_GATHER, from, to, count, type, .comm = comm}, stream);
}

int ncclBroadcast(const void* from, void* to, size_t count, int type, int root, Comm* comm, Stream* stream) {
    return submit((Call){BROADCAST, from, to, count, type, .peer = root, comm}, stream);
}

int ncclBcast(void* buffer, size_t count, int type, int root, Comm* comm, Stream* stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, Comm* comm, Stream* stream) {
    return submit((Call){ALL_REDUCE, from, to, count, type, op, .comm = comm}, stream);
}

int ncclReduceScatter(const void* from, void* to, size_t count, int type, int op, Comm* comm,
                      Stream* stream) {
    return submit((Call){REDUCE_SCATTER, from, to, count, type, op, .comm = comm}, stream);
}

// ---- NCCL's communicators

int ncclGetUniqueId(UniqueId* id) {
    static int made;
    *id = (UniqueId){0};
    sprintf(id->text, "%d-%d", getpid(), ADD(made, 1));
    return 0;
}

int ncclCommInitRank(Comm** comm, int size, UniqueId id, int rank) {
    if (size > MAX_GPUS)
        return NCCL_INVALID_ARGUMENT;
    *comm = copy_of(&(Comm){id, size, rank}, sizeof(Comm));
    return 0;
}

int ncclCommInitRankConfig(Comm** comm, int size, UniqueId id, int rank) {
    return ncclCommInitRank(comm, size, id, rank);
}
int ncclCommAbort(Comm* comm) {
    comm->aborted = 1;
    return 0;
}
int ncclCommCount(Comm* comm, int* size) {
    *size = comm->size;
    return 0;
}
int ncclCommUserRank(Comm* comm, int* rank) {
    *rank = comm->rank;
    return 0;
}
int ncclCommGetAsyncError(Comm* comm, int* error) {
    *error = 0;
    return 0;
}
int ncclGetVersion(int* version) {
    *version = 22809;
    return 0;
}
const char* ncclGetErrorString(int error) { return "refused by the stand-in"; }
const char* ncclGetLastError(Comm* comm) { return ""; }
