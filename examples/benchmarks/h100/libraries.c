// Stands in for the CUDA driver and runtime, cuDNN and cuBLAS. Memory is never touched, and kernels do nothing.
// Functions that are not here succeed and do nothing: dry_run.py writes those.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CAPACITY 85000000000
#define PAGE 4096
// Under a name of its own, so that its parameters need not match the header's.
#define DEFINE(name, ...) int own_##name(__VA_ARGS__) __asm__(#name); int own_##name(__VA_ARGS__)
#define ANSWERS(name, value) DEFINE(name, int *answer) { *answer = value; return 0; }
#define CREATES(name) DEFINE(name, void **handle) { *handle = calloc(64, 1); return 0; }
#define DESTROYS(name) DEFINE(name, void *handle) { free(handle); return 0; }
#define LAUNCHES(name) DEFINE(name, void) { launches++; return 0; }

long launches;
static size_t used;

// The device

static int attribute(int which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return 9;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxThreadsPerBlock: return 1024;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxRegistersPerBlock: return 65536;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
        default: return 0;
    }
}

DEFINE(cudaGetDeviceProperties, struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .name = "H100, dry run",
        .totalGlobalMem = CAPACITY,
        .l2CacheSize = 50 << 20,
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .warpSize = attribute(cudaDevAttrWarpSize),
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
    };
    return 0;
}

DEFINE(cudaDeviceGetAttribute, int *value, int which) { *value = attribute(which); return 0; }
DEFINE(cuDeviceGetAttribute, int *value, int which) { *value = attribute(which); return 0; }
DEFINE(cudaDeviceGetStreamPriorityRange, int *least, int *most) { *least = 0; *most = -5; return 0; }
DEFINE(cuDevicePrimaryCtxGetState, int device, int *flags, int *active) { *flags = 0; *active = 1; return 0; }
DEFINE(cuCtxGetCurrent, void **context) { *context = &used; return 0; }
ANSWERS(cudaGetDeviceCount, 1) ANSWERS(cudaGetDevice, 0) ANSWERS(cuDeviceGet, 0) ANSWERS(cuCtxGetDevice, 0)
ANSWERS(cudaDriverGetVersion, CUDART_VERSION) ANSWERS(cudaRuntimeGetVersion, CUDART_VERSION)

DEFINE(cudaGetDriverEntryPointByVersion, char *name, void **function, int version, long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status) *status = !*function;
    return 0;
}

// The profiler's library asks, and would use what it is not given.
DEFINE(cuGetExportTable, void) { return cudaErrorNotSupported; }
DEFINE(cuGetProcAddress_v2, void) { return cudaErrorNotSupported; }

// Memory. Each allocation has its size in the page before it.

DEFINE(cudaMalloc, char **memory, size_t size) {
    if (used + size > CAPACITY) return cudaErrorMemoryAllocation;
    char *start = mmap(0, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
    used += *(size_t *)start = size;
    *memory = start + PAGE;
    return 0;
}

DEFINE(cudaFree, char *memory) {
    if (!memory) return 0;
    size_t size = *(size_t *)(memory - PAGE);
    used -= size;
    return munmap(memory - PAGE, PAGE + size);
}

DEFINE(cudaMemcpyAsync, void *to, void *from, size_t size, int kind) {
    launches++;
    if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
    return 0;
}

DEFINE(cudaHostAlloc, void **memory, size_t size) { *memory = malloc(size); return 0; }
DEFINE(cudaMemGetInfo, size_t *available, size_t *total) { *available = (*total = CAPACITY) - used; return 0; }
DEFINE(cudaPointerGetAttributes, struct cudaPointerAttributes *found) { memset(found, 0, sizeof *found); return 0; }
DEFINE(cuPointerGetAttribute, void **on_device, int which, void *pointer) { *on_device = pointer; return 0; }

// Kernels, streams and events

DEFINE(cudaFuncGetAttributes, struct cudaFuncAttributes *found) {
    *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
    return 0;
}

DEFINE(cuFuncGetAttribute, int *value, int which) { *value = which == 0 ? 1024 : 0; return 0; }  // its most threads
DEFINE(cudaStreamIsCapturing, void *stream, int *status) { *status = 0; return 0; }
DEFINE(cudaStreamGetCaptureInfo, void *stream, int *status) { *status = 0; return 0; }
DEFINE(cudaEventElapsedTime, float *milliseconds) { *milliseconds = 0.3; return 0; }
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 4)
CREATES(cudaStreamCreateWithPriority) CREATES(cuModuleLoad) CREATES(cuModuleLoadData) CREATES(cuModuleGetFunction)
LAUNCHES(__cudaLaunchKernel) LAUNCHES(cudaLaunchKernel) LAUNCHES(cudaLaunchKernelExC) LAUNCHES(cudaMemsetAsync)
LAUNCHES(cuLaunchKernel) LAUNCHES(cuLaunchKernelEx)

// cuBLAS

DEFINE(cublasLtMatmulAlgoGetHeuristic, void *handle, void *product, void *a, void *b, void *c, void *d,
       void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

CREATES(cublasCreate_v2)
LAUNCHES(cublasLtMatmul) LAUNCHES(cublasGemmEx) LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2) LAUNCHES(cublasSgemmStridedBatched)

// cuDNN, through its interface of version 7. A descriptor holds a tensor's sizes, or a convolution's strides.

typedef struct { int algorithm, status; float time; size_t workspace; int deterministic, math, reserved[3]; } Choice;

size_t (*convolution_workspace)(int direction, int *input, int *filter, int *strides);  // set from Python

static int choose(int direction, int *input, int *filter, int *strides, int *found, Choice *choice) {
    *choice = (Choice){.workspace = convolution_workspace(direction, input, filter, strides), .deterministic = 1};
    *found = 1;
    return 0;
}

#define CHOOSES(name, direction, ...) \
    DEFINE(name, void *handle, __VA_ARGS__, int wanted, int *found, Choice *choice) { \
        return choose(direction, input, filter, strides, found, choice); \
    }
CHOOSES(cudnnGetConvolutionForwardAlgorithm_v7, 0, int *input, int *filter, int *strides, int *output)
CHOOSES(cudnnGetConvolutionBackwardDataAlgorithm_v7, 1, int *filter, int *output, int *strides, int *input)
CHOOSES(cudnnGetConvolutionBackwardFilterAlgorithm_v7, 2, int *input, int *output, int *strides, int *filter)

static int describe(int *descriptor, int count, int *sizes) { memcpy(descriptor, sizes, count * sizeof(int)); return 0; }
DEFINE(cudnnSetTensorNdDescriptor, int *own, int type, int count, int *sizes) { return describe(own, count, sizes); }
DEFINE(cudnnSetFilterNdDescriptor, int *own, int type, int layout, int count, int *sizes) {
    return describe(own, count, sizes);
}
DEFINE(cudnnSetConvolutionNdDescriptor, int *own, int count, int *padding, int *strides) {
    return describe(own, count, strides);
}

#define NEEDS_NOTHING(name, ...) DEFINE(name, __VA_ARGS__, size_t *size) { *size = 0; return 0; }
#define FIVE long a, long b, long c, long d, long e
NEEDS_NOTHING(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, FIVE)
NEEDS_NOTHING(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, FIVE, long f, long g, long h)
NEEDS_NOTHING(cudnnGetBatchNormalizationBackwardExWorkspaceSize, FIVE, long f, long g, long h, long i, long j)

CREATES(cudnnCreate)
CREATES(cudnnCreateTensorDescriptor) CREATES(cudnnCreateFilterDescriptor) CREATES(cudnnCreateConvolutionDescriptor)
DESTROYS(cudnnDestroyTensorDescriptor) DESTROYS(cudnnDestroyFilterDescriptor) DESTROYS(cudnnDestroyConvolutionDescriptor)
LAUNCHES(cudnnConvolutionForward) LAUNCHES(cudnnConvolutionBackwardData) LAUNCHES(cudnnConvolutionBackwardFilter)
