// A stand-in for the CUDA runtime, the driver, NVML, NVRTC, cuBLAS and NCCL, to be preloaded under torch's
// CUDA wheel. Device memory is host memory and every call finishes before it returns. Kernels do nothing:
// dtorch_standin.py writes their results. The symbols with no body of their own are listed in symbols.txt.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// The parts share their state, so they are one translation unit, in this order.
// clang-format off
#include "state.c"
#include "devices.c"
#include "graphs.c"
#include "streams.c"
#include "memory.c"
#include "kernels.c"
#include "nccl.c"
#include "symbols.c"
