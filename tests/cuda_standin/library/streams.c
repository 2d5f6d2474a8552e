// Streams and events

int cudaStreamCreateWithPriority(Stream** stream, int flags, int priority) {
    START();
    make_context();
    *stream = copy_of(&(Stream){device, priority, NULL}, sizeof(Stream));
    return 0;
}

int cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
int cudaStreamGetPriority(Stream* stream, int* value) {
    *value = is_made(stream) ? stream->priority : 0;
    return 0;
}
int cudaStreamSynchronize(Stream* stream) {
    ADD(standin_waits, 1);
    return check_wait(capture_of(stream));
}
int cudaDeviceSynchronize(void) {
    ADD(standin_waits, 1);
    return check_wait(if_open(capture_on[device]));
}

int cudaEventCreate(Event** event) {
    *event = copy_of(&(Event){.device = device}, sizeof(Event));
    return 0;
}
int cudaEventCreateWithFlags(Event** event, int flags) { return cudaEventCreate(event); }
int cudaEventDestroy(Event* event) {
    free(event);
    return 0;
}
int cudaEventQuery(Event* event) { return check_wait(if_open(event->graph)); }
int cudaEventSynchronize(Event* event) {
    ADD(standin_waits, 1);
    return cudaEventQuery(event);
}
int cudaEventElapsedTime(float* time, Event* a, Event* b) {
    *time = b->milliseconds - a->milliseconds;
    return 0;
}

int cudaEventRecord(Event* event, Stream* stream) {
    ADD(standin_events, 1);
    if (is_made(stream) && stream->device != event->device)
        return fail(cudaErrorInvalidResourceHandle);
    event->milliseconds = milliseconds();
    event->graph = capture_of(stream);
    return 0;
}

int cudaEventRecordWithFlags(Event* event, Stream* stream, int flags) {
    return cudaEventRecord(event, stream);
}

// A stream that waits for a captured event joins that capture.
int cudaStreamWaitEvent(Stream* stream, Event* event, int flags) {
    if (is_made(stream) && if_open(event->graph))
        stream->graph = event->graph;
    return 0;
}
