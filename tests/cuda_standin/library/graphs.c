// Graphs: copies, NCCL calls and the results of kernels are recorded in one list, and replayed in its order

static int record(Graph* graph, int (*run)(void*), void* data) {
    *graph->end = copy_of(&(Node){run, data, NULL}, sizeof(Node));
    graph->end = &(*graph->end)->next;
    return 0;
}

static int spoil(Graph* graph) {
    graph->status = cudaStreamCaptureStatusInvalidated;
    return fail(cudaErrorStreamCaptureUnsupported);
}

// A wait is illegal for work that is being captured, and on a thread that captures.
static int check_wait(Graph* awaited) {
    if (awaited)
        return spoil(awaited);
    return own_capture && capture_mode != cudaStreamCaptureModeRelaxed ? spoil(own_capture) : 0;
}

int cudaThreadExchangeStreamCaptureMode(int* mode) {
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

int cudaStreamBeginCapture(Stream* stream, int mode) {
    static unsigned long long captures;
    if (!is_made(stream))
        return fail(cudaErrorStreamCaptureUnsupported);
    Graph* graph = calloc(1, sizeof *graph);
    *graph = (Graph){cudaStreamCaptureStatusActive, stream->device, ADD(captures, 1), NULL, &graph->first};
    stream->graph = own_capture = capture_on[stream->device] = graph;
    return 0;
}

int cudaStreamEndCapture(Stream* stream, Graph** result) {
    Graph* graph = capture_of(stream);
    if (!graph)
        return fail(cudaErrorIllegalState);
    *result = graph->status == cudaStreamCaptureStatusActive ? graph : NULL;
    graph->status = cudaStreamCaptureStatusNone;
    own_capture = NULL;
    return *result ? 0 : fail(cudaErrorStreamCaptureInvalidated);
}

int cudaStreamGetCaptureInfo(Stream* stream, int* status, unsigned long long* id, Graph** result, void* nodes,
                             void* edges, size_t* count) {
    Graph* graph = capture_of(stream);
    *status = graph ? graph->status : cudaStreamCaptureStatusNone;
    if (id && graph)
        *id = graph->id;
    if (result)
        *result = graph;
    if (count)
        *count = 0;
    return 0;
}

int cudaStreamIsCapturing(Stream* stream, int* status) {
    return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
}

int cudaGraphGetNodes(Graph* graph, void* nodes, size_t* count) {
    *count = 1;
    return 0;
}
int cudaGraphInstantiateWithFlags(Graph** runnable, Graph* graph, long flags) {
    *runnable = graph;
    return 0;
}

int cudaGraphLaunch(Graph* graph, Stream* stream) {
    ADD(standin_graph_launches, 1);
    for (Node* node = graph->first; node; node = node->next)
        if (node->run(node->data))
            return fail(cudaErrorLaunchFailure);
    return 0;
}

// For dtorch_standin.py.
void standin_set_in_operator(int inside) { in_operator = inside; }
int standin_is_capturing(Stream* stream) { return capture_of(stream) != NULL; }
void standin_record(Stream* stream, int (*run)(void*), void* data) { record(capture_of(stream), run, data); }
