// CUDA for a gpumart job: allocate, copy, load PTX, launch and wait.
//
// This header is all that a C99 or C++ program needs. Build with `clang --target=wasm32-wasi`, and
// the provider supplies the functions as imports from the module "gpumart_cuda". See
// examples/saxpy for a whole program.
//
// Devices are the lease's GPUs or its slice, numbered from 0. Buffers and kernels are handles,
// never 0, and belong to one device. Every function but gpumart_cuda_error returns one of the
// statuses below.
//
// A job may hold:
//   on each device, the lease's GPU memory
//   4,096 buffers
//   256 kernels, from at most 16 MiB of PTX each and 64 MiB in all
// and a launch takes at most 64 arguments.

#ifndef GPUMART_CUDA_H
#define GPUMART_CUDA_H

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    GPUMART_CUDA_OK = 0,
    // The card is simulated, or the host has no driver. Nothing ever falls back to the CPU.
    GPUMART_CUDA_NO_DEVICE = 1,
    // A bad handle, range, pointer or argument.
    GPUMART_CUDA_INVALID = 2,
    // The call would pass one of the limits above.
    GPUMART_CUDA_QUOTA = 3,
    // The driver refused. After a kernel faults, all later calls on that device fail this way.
    GPUMART_CUDA_DRIVER = 4
};

typedef uint32_t gpumart_cuda_buffer;
typedef uint32_t gpumart_cuda_kernel;

// CUDA's <<<grid, block, shared_bytes>>>. A dimension that is not used is 1.
typedef struct gpumart_cuda_shape {
    uint32_t grid[3];       // blocks, in x, y and z
    uint32_t block[3];      // threads in each block, in x, y and z
    uint32_t shared_bytes;  // dynamic shared memory for each block
} gpumart_cuda_shape;

enum {
    GPUMART_CUDA_ARG_BUFFER = 1,  // a buffer's handle; the kernel gets its device address
    GPUMART_CUDA_ARG_32 = 2,      // the low 32 bits of the value
    GPUMART_CUDA_ARG_64 = 3       // all 64 bits
};

// One argument of a kernel. The gpumart_cuda_arg_* functions make them.
typedef struct gpumart_cuda_arg {
    uint32_t kind;
    uint32_t reserved;  // 0
    uint64_t value;
} gpumart_cuda_arg;

// The host reads these layouts. C99 has no static_assert, but refuses an array of negative size.
typedef char gpumart_cuda_shape_is_28_bytes[sizeof(gpumart_cuda_shape) == 28 ? 1 : -1];
typedef char gpumart_cuda_arg_is_16_bytes[sizeof(gpumart_cuda_arg) == 16 ? 1 : -1];

// Other targets get plain declarations, so that editors and native tests can read the header.
#ifdef __wasm__
#define GPUMART_CUDA_IMPORT(name) __attribute__((import_module("gpumart_cuda"), import_name(name)))
#else
#define GPUMART_CUDA_IMPORT(name)
#endif

// Gives the number of devices in the lease.
GPUMART_CUDA_IMPORT("device_count")
int32_t gpumart_cuda_device_count(uint32_t *count);

// Gives a buffer of at least one byte, filled with zeroes.
GPUMART_CUDA_IMPORT("alloc")
int32_t gpumart_cuda_alloc(uint32_t device, uint64_t bytes, gpumart_cuda_buffer *buffer);

// Frees a buffer, and returns its bytes to the quota.
GPUMART_CUDA_IMPORT("free")
int32_t gpumart_cuda_free(gpumart_cuda_buffer buffer);

// Copies into the buffer, starting `offset` bytes in.
GPUMART_CUDA_IMPORT("write")
int32_t gpumart_cuda_write(gpumart_cuda_buffer buffer, uint64_t offset, const void *from,
                           uint32_t bytes);

// Waits for earlier launches, then copies out of the buffer, starting `offset` bytes in.
GPUMART_CUDA_IMPORT("read")
int32_t gpumart_cuda_read(gpumart_cuda_buffer buffer, uint64_t offset, void *to, uint32_t bytes);

// Compiles PTX text, as `nvcc --ptx` writes it, and gives its `.entry` of that name. Neither length
// counts a final NUL, and neither text may hold one. A cubin or a fatbin is not accepted.
GPUMART_CUDA_IMPORT("load")
int32_t gpumart_cuda_load(uint32_t device, const char *ptx, uint32_t ptx_bytes, const char *name,
                          uint32_t name_bytes, gpumart_cuda_kernel *kernel);

// Starts a kernel and returns without waiting, so a fault shows in a later call. The arguments must
// match the kernel's parameters in number, order and width.
GPUMART_CUDA_IMPORT("launch")
int32_t gpumart_cuda_launch(gpumart_cuda_kernel kernel, const gpumart_cuda_shape *shape,
                            const gpumart_cuda_arg *args, uint32_t count);

// Waits for every launch on the device.
GPUMART_CUDA_IMPORT("wait")
int32_t gpumart_cuda_wait(uint32_t device);

// Copies the last failure in words, NUL-terminated and cut to fit. Returns its length as copied.
GPUMART_CUDA_IMPORT("error")
int32_t gpumart_cuda_error(char *to, uint32_t capacity);

#undef GPUMART_CUDA_IMPORT

static inline gpumart_cuda_arg gpumart_cuda_arg_buffer(gpumart_cuda_buffer buffer) {
    gpumart_cuda_arg arg = {GPUMART_CUDA_ARG_BUFFER, 0, buffer};
    return arg;
}

static inline gpumart_cuda_arg gpumart_cuda_arg_u32(uint32_t value) {
    gpumart_cuda_arg arg = {GPUMART_CUDA_ARG_32, 0, value};
    return arg;
}

static inline gpumart_cuda_arg gpumart_cuda_arg_u64(uint64_t value) {
    gpumart_cuda_arg arg = {GPUMART_CUDA_ARG_64, 0, value};
    return arg;
}

static inline gpumart_cuda_arg gpumart_cuda_arg_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return gpumart_cuda_arg_u32(bits);
}

static inline gpumart_cuda_arg gpumart_cuda_arg_double(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return gpumart_cuda_arg_u64(bits);
}

#ifdef __cplusplus
}
#endif

#endif
