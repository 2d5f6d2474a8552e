// Kernels and cuBLAS: checked and counted, never run

static int launch(const char* symbol) {
    static int told;
    if (!own_capture)
        ADD(standin_launches, 1);
    if (!in_operator && ADD(told, 1) == 1)
        fprintf(stderr, "stand-in: no values for a kernel outside torch's operators (%s)\n", symbol);
    return 0;
}

int cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, Stream* stream) {
    if (is_made(stream) && stream->device != device)
        return fail(cudaErrorInvalidResourceHandle);
    if (!grid.x || !grid.y || !grid.z || !block.x)
        return fail(cudaErrorInvalidConfiguration);
    return launch(__func__);
}

int __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, Stream* stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

static __thread struct {
    dim3 grid, block;
    size_t shared;
    void* stream;
} pushed; // what <<<...>>> was given

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
    pushed = (typeof(pushed)){grid, block, shared, stream};
    return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared = pushed.shared;
    *stream = pushed.stream;
    return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, void* kernel) {
    *attributes = (typeof(*attributes)){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return 0;
}

int cuFuncGetAttribute(int* value, int which, void* kernel) {
    enum { MAX_THREADS = 0, REGISTERS = 4 };
    *value = which == MAX_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
    return 0;
}

// CUDA's libraries ask the driver for private tables, and work without them.
int cuGetExportTable(const void** table, const void* id) { return cudaErrorNotSupported; }

// NVRTC makes no code. torch compiles a hundred kernels with it at first use, which takes a second each.
int nvrtcVersion(int* major, int* minor) {
    *major = 13;
    *minor = 0;
    return 0;
}
int nvrtcGetCUBINSize(void* program, size_t* bytes) {
    *bytes = 1;
    return 0;
}

static void* handle; // stands for every module, function and library handle
void** __cudaRegisterFatBinary(void* binary) { return &handle; }
int __cudaGetKernel(void** kernel, void* function) {
    *kernel = function;
    return 0;
}
int cuModuleLoadData(void** module) {
    *module = &handle;
    return 0;
}
int cuModuleGetFunction(void** function) {
    *function = &handle;
    return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
    *blocks = 2;
    return 0;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) {
    *blocks = 2;
    return 0;
}
int cublasCreate_v2(void** made) {
    START();
    *made = malloc(1);
    return 0;
}
size_t cublasLtGetVersion(void) { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(void* library, void* product, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, void* results, int* found) {
    *found = 1;
    return 0;
}
