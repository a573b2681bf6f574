// The challenges' kernels. They must agree bit for bit with `attest/src/challenge`, which says why
// each step is there. `scripts/build-kernels` compiles this file to `kernels.ptx`.
//
// A kernel has no barrier and no shared memory, and each argument has 64 bits. So the tests' stand-in
// for libcuda can compile this same file for the host, and run a kernel's threads one by one.

typedef unsigned long long u64;
typedef unsigned u32;

#ifdef __CUDA_ARCH__
#define KERNEL extern "C" __attribute__((global)) void
#define HELPER static inline __attribute__((device))
#define THREAD \
    ((u64)__nvvm_read_ptx_sreg_ctaid_x() * __nvvm_read_ptx_sreg_ntid_x() + __nvvm_read_ptx_sreg_tid_x())
#else
#define KERNEL static void
#define HELPER static inline
static u64 THREAD;
#endif

#define GOLDEN 0x9e3779b97f4a7c15ull
enum { SEGMENT_WORDS = 8192, PAGE_WORDS = 512, LANES = 32 };

HELPER u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

HELPER u64 below(u64 x, u64 bound) { return (x >> 32) * bound >> 32; }

// A thread writes one word of a stream.
KERNEL challenge_fill(u64 threads, u64 *to, u64 key, u64 first) {
    u64 index = THREAD;
    if (index < threads) to[index] = mix(key + (first + index) * GOLDEN);
}

// A thread narrows four sums of a row to four bytes. The width is a power of two.
KERNEL challenge_narrow(u64 threads, u32 *to, const u32 *sums, u64 width, u64 salt) {
    u64 index = THREAD;
    if (index >= threads) return;
    u32 column = 4 * index & (width - 1), bytes = 0;
    for (u32 byte = 0; byte < 4; byte++) {
        u32 x = sums[4 * index + byte] + (u32)salt + (column + byte) * 0x9e3779b9u;
        x = (x ^ x >> 16) * 0x7feb352du;
        x = (x ^ x >> 15) * 0x846ca68bu;
        bytes |= x >> 24 << 8 * byte;
    }
    to[index] = bytes;
}

// A thread folds one row, or one walker's lanes, into its result.
KERNEL challenge_digest(u64 threads, u64 *__restrict to, const u64 *__restrict from, u64 words) {
    u64 index = THREAD, x = GOLDEN;
    if (index >= threads) return;
    for (u64 word = 0; word < words; word++) x = mix(x ^ from[index * words + word]);
    to[index] = x;
}

// A thread grows one segment.
KERNEL challenge_grow(u64 threads, u64 *memory, u64 key, u64 first) {
    if (THREAD >= threads) return;
    u64 number = first + THREAD, *segment = memory + number * SEGMENT_WORDS;
    u64 x = segment[0] = mix(key + number * GOLDEN);
    for (u64 index = 1; index < SEGMENT_WORDS; index++)
        segment[index] = x = mix((x ^ GOLDEN) + segment[below(x, index)]);
    for (u64 index = 0; index < SEGMENT_WORDS; index++)
        segment[index] = x = mix((x ^ segment[index]) + segment[below(x, SEGMENT_WORDS)]);
}

// A warp takes one walker over one page. Its threads read neighbouring words.
KERNEL challenge_hop(u64 threads, u64 *__restrict after, const u64 *__restrict before,
                     const u64 *__restrict memory, u64 pages) {
    u64 index = THREAD, lane = index % LANES, state = 0;
    if (index >= threads) return;
    for (u32 other = 0; other < LANES; other++) state += before[index - lane + other];
    state = mix(state);
    const u64 *page = memory + below(state, pages) * PAGE_WORDS;
    u64 x = state + lane;
    for (u32 word = 0; word < PAGE_WORDS; word += LANES) x = mix(x ^ page[word + lane]);
    after[index] = x;
}
