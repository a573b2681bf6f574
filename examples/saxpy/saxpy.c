// Computes y = a*x + y over N floats on the lease's first GPU, and checks every result.
//
// usage: saxpy [N]

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpumart_cuda.h"

// MAX_N keeps a vector's size in bytes within 32 bits.
enum { DEVICE = 0, BLOCK = 256, DEFAULT_N = 1000000, MAX_N = 1000000000 };

static const float A = 2.5f;

// The driver compiles this for the card at hand, which may be sm_70 or anything newer. In CUDA C++:
//
//   extern "C" __global__ void saxpy(unsigned n, float a, const float *x, float *y) {
//       unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
//       if (i < n) y[i] = a * x[i] + y[i];
//   }
static const char PTX[] =
    ".version 6.0\n"
    ".target sm_70\n"
    ".address_size 64\n"
    ".visible .entry saxpy(.param .u32 n, .param .f32 a, .param .u64 x, .param .u64 y) {\n"
    "    .reg .pred %past;\n"
    "    .reg .u32 %n, %block, %width, %thread, %i;\n"
    "    .reg .u64 %x, %y, %offset;\n"
    "    .reg .f32 %a, %xi, %yi;\n"
    "    mov.u32 %block, %ctaid.x;\n"
    "    mov.u32 %width, %ntid.x;\n"
    "    mov.u32 %thread, %tid.x;\n"
    "    mad.lo.u32 %i, %block, %width, %thread;\n"
    "    ld.param.u32 %n, [n];\n"
    "    setp.ge.u32 %past, %i, %n;\n"
    "    @%past ret;\n"
    "    ld.param.f32 %a, [a];\n"
    "    ld.param.u64 %x, [x];\n"
    "    ld.param.u64 %y, [y];\n"
    "    cvta.to.global.u64 %x, %x;\n"
    "    cvta.to.global.u64 %y, %y;\n"
    "    mul.wide.u32 %offset, %i, 4;\n"
    "    add.u64 %x, %x, %offset;\n"
    "    add.u64 %y, %y, %offset;\n"
    "    ld.global.f32 %xi, [%x];\n"
    "    ld.global.f32 %yi, [%y];\n"
    "    fma.rn.f32 %yi, %a, %xi, %yi;\n"
    "    st.global.f32 [%y], %yi;\n"
    "    ret;\n"
    "}\n";

// Small whole numbers keep every result exact, whether or not the multiply and the add are fused.
// No x is 0, so an element that the kernel skipped is wrong.
static float x_at(uint32_t i) { return 1 + i % 4093; }
static float y_at(uint32_t i) { return i % 1021; }

__attribute__((format(printf, 1, 2))) static _Noreturn void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    fputs("saxpy: ", stderr);
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
    va_end(values);
    exit(1);
}

static void check(int32_t status) {
    if (status == GPUMART_CUDA_OK) return;
    char text[1024];
    gpumart_cuda_error(text, sizeof text);
    fail("%s", text);
}

// Makes a vector on the device, by way of `staging`.
static gpumart_cuda_buffer upload(float *staging, uint32_t n, float (*value_at)(uint32_t)) {
    gpumart_cuda_buffer buffer;
    check(gpumart_cuda_alloc(DEVICE, n * sizeof *staging, &buffer));
    for (uint32_t i = 0; i < n; i++) staging[i] = value_at(i);
    check(gpumart_cuda_write(buffer, 0, staging, n * sizeof *staging));
    return buffer;
}

static uint32_t parse_n(const char *text) {
    char *end;
    long n = strtol(text, &end, 10);
    if (*end || n < 1 || n > MAX_N)
        fail("N must be a whole number from 1 to %d, not \"%s\"", MAX_N, text);
    return n;
}

int main(int argc, char **argv) {
    if (argc > 2) fail("give only N, or no arguments for %d", DEFAULT_N);
    uint32_t n = argc == 2 ? parse_n(argv[1]) : DEFAULT_N;

    gpumart_cuda_kernel kernel;
    check(gpumart_cuda_load(DEVICE, PTX, strlen(PTX), "saxpy", strlen("saxpy"), &kernel));

    float *values = malloc(n * sizeof *values);
    if (!values) fail("%u floats do not fit in the job's memory; try a smaller N", n);
    gpumart_cuda_buffer x = upload(values, n, x_at), y = upload(values, n, y_at);

    gpumart_cuda_shape shape = {.grid = {(n + BLOCK - 1) / BLOCK, 1, 1}, .block = {BLOCK, 1, 1}};
    gpumart_cuda_arg args[] = {gpumart_cuda_arg_u32(n), gpumart_cuda_arg_float(A),
                               gpumart_cuda_arg_buffer(x), gpumart_cuda_arg_buffer(y)};
    check(gpumart_cuda_launch(kernel, &shape, args, sizeof args / sizeof *args));
    check(gpumart_cuda_read(y, 0, values, n * sizeof *values));  // waits for the kernel

    for (uint32_t i = 0; i < n; i++) {
        float expected = A * x_at(i) + y_at(i);
        if (values[i] != expected) fail("y[%u] is %g, not %g", i, values[i], expected);
    }

    check(gpumart_cuda_free(x));
    check(gpumart_cuda_free(y));
    free(values);
    printf("saxpy: %u results are right\n", n);
    return 0;
}
