// The symbols of symbols.txt, which run.py turns into symbols.inc

static int refuse(const char* symbol) {
    fprintf(stderr, "stand-in: %s is not covered\n", symbol);
    return strncmp(symbol, "nccl", 4) ? fail(cudaErrorNotSupported) : NCCL_INVALID_USAGE;
}

#define SUCCEED(symbol)                                                                                      \
    int symbol() { return 0; }
#define LAUNCH(symbol)                                                                                       \
    int symbol() { return launch(#symbol); }
#define REFUSE(symbol)                                                                                       \
    int symbol() { return refuse(#symbol); }
#include "symbols.inc"

static int unlisted(void) { return refuse("a driver function that symbols.txt lacks"); }

int cudaGetDriverEntryPointByVersion(const char* symbol, void** function, int version, long flags,
                                     int* status) {
    *function = dlsym(RTLD_DEFAULT, symbol) ?: (void*)unlisted;
    if (status)
        *status = cudaDriverEntryPointSuccess;
    return 0;
}
