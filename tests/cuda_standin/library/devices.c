// ---- Errors and versions

int cudaPeekAtLastError(void) { return last_error; }
const char* cudaGetErrorName(int error) { return "cudaErrorStandin"; }
int cudaDriverGetVersion(int* version) {
    *version = 13000;
    return 0;
}
int cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

const char* cudaGetErrorString(int error) {
    switch (error) {
    case cudaErrorInitializationError:
        return "initialization error";
    case cudaErrorInvalidConfiguration:
        return "invalid configuration argument";
    case cudaErrorNoDevice:
        return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
        return "invalid resource handle";
    case cudaErrorLaunchFailure:
        return "unspecified launch failure";
    case cudaErrorNotSupported:
        return "operation not supported by the stand-in";
    case cudaErrorStreamCaptureUnsupported:
        return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
        return "operation failed due to a previous error during capture";
    default:
        return "stand-in error";
    }
}

int cuGetErrorString(int error, const char** text) {
    *text = cudaGetErrorString(error);
    return 0;
}

// ---- Devices: each claims to be an H100

int cudaGetDeviceCount(int* count) {
    *count = 0;
    START();
    *count = gpus();
    return 0;
}
int nvmlDeviceGetCount_v2(int* count) {
    *count = gpus();
    return 0;
}
int cudaGetDevice(int* index) {
    START();
    *index = device;
    return 0;
}
int cuDeviceGet(int* handle, int index) {
    *handle = index;
    return 0;
}
int cuCtxGetCurrent(void** context) {
    *context = &contexts;
    return 0;
}
int cudaDeviceCanAccessPeer(int* can, int index, int peer) {
    *can = 1;
    return 0;
}
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return 0;
}
int cudaDeviceGetPCIBusId(char* id, int size, int index) {
    snprintf(id, size, "0000:%02x:00.0", index);
    return 0;
}

int cudaSetDevice(int index) {
    START();
    if (index < 0 || index >= gpus())
        return fail(cudaErrorInvalidDevice);
    device = index;
    make_context();
    return 0;
}

int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) {
    *flags = 0;
    *active = contexts >> index & 1;
    return 0;
}

static const struct cudaDeviceProp H100 = {
    .name = "Stand-in H100",
    .major = 9,
    .minor = 0,
    .totalGlobalMem = MEMORY_BYTES,
    .l2CacheSize = 50 << 20,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .unifiedAddressing = 1,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .sharedMemPerBlock = 49152,
    .sharedMemPerBlockOptin = 232448,
    .sharedMemPerMultiprocessor = 233472,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .maxGridSize = {2147483647, 65535, 65535},
    .maxThreadsDim = {1024, 1024, 64},
};

int cudaGetDeviceProperties(struct cudaDeviceProp* properties, int index) {
    START();
    *properties = H100;
    properties->pciBusID = index;
    return 0;
}

static int attribute(int which) {
    switch (which) {
    case cudaDevAttrMaxGridDimX:
        return H100.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock:
        return H100.sharedMemPerBlock;
    case cudaDevAttrWarpSize:
        return H100.warpSize;
    case cudaDevAttrMultiProcessorCount:
        return H100.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
        return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrComputeCapabilityMajor:
        return H100.major;
    case cudaDevAttrComputeCapabilityMinor:
        return H100.minor;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
        return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        return H100.sharedMemPerBlockOptin;
    default:
        return 1024; // right for the limits on threads, and "yes" for every feature
    }
}

int cudaDeviceGetAttribute(int* value, int which, int index) {
    *value = attribute(which);
    return 0;
}
int cuDeviceGetAttribute(int* value, int which, int index) {
    *value = attribute(which);
    return 0;
}
