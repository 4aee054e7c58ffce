// Runs a kernel over a grid, one warp after another. Every kernel is linked with this.
//
// Each of a warp's lanes is a fiber, which runs until it ends or reaches a shuffle.
//
// -fsanitize=kernel-address makes g++ call a hook before a kernel's every access through a pointer.
// The hooks here hold each to a GPU's rules: aligned to its own width, and inside a live allocation.
#include <ucontext.h>

typedef unsigned long long Word;
enum { LANES = 32, STACK_BYTES = 1 << 18 };
enum Cause : Word { NONE, ILLEGAL, MISALIGNED, DIVERGED };
struct Span { Word start, end; };
struct Fault { Cause cause; Word bytes; };
struct Coordinate { unsigned x; };
typedef void* Jump[5];

struct Lane {
    Jump jump;
    bool has_fiber;
    int shuffle;  // the source line of the one that it waits at, or 0
    Word offered, published;
};

Coordinate threadIdx, blockIdx, gridDim;
static Lane lanes[LANES];
alignas(16) static char stacks[LANES][STACK_BYTES];
static Jump scheduler;
static void (*kernel)(const void*);
static const void* arguments;
static const Span* spans;  // sorted
static long span_count;
static Fault* fault;

// swapcontext would make a system call each time, so it only starts the fibers.
__attribute__((noipa)) static void jump_to(Jump target) { __builtin_longjmp(target, 1); }

__attribute__((noipa)) static void switch_to(Jump target, Jump own) {
    if (!__builtin_setjmp(own)) jump_to(target);
}

static void run_threads_for_ever() {
    for (Lane& lane = lanes[threadIdx.x % LANES];;) {
        kernel(arguments);
        switch_to(scheduler, lane.jump);
    }
}

__attribute__((noipa)) static void start_fiber(int number) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[number];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_threads_for_ever, 0);
    lanes[number].has_fiber = true;
    setcontext(&context);
}

__attribute__((noipa)) static void resume(int number) {
    if (__builtin_setjmp(scheduler)) return;
    if (lanes[number].has_fiber) jump_to(lanes[number].jump);
    start_fiber(number);
}

static void run_warp(unsigned first_thread, bool backwards) {
    do {
        for (int turn = 0; turn < LANES && !fault->cause; ++turn) {
            const int number = backwards ? LANES - 1 - turn : turn;
            threadIdx.x = first_thread + number;
            lanes[number].shuffle = 0;
            resume(number);
        }
        for (Lane& lane : lanes) {
            lane.published = lane.offered;
            if (lane.shuffle != lanes[0].shuffle && !fault->cause) fault->cause = DIVERGED;
        }
    } while (lanes[0].shuffle && !fault->cause);
}

static inline void check_access(Word address, Word bytes, Word alignment) {
    if (address - (Word)stacks[threadIdx.x % LANES] < STACK_BYTES) return;
    long low = 0, high = span_count;
    while (low < high) {
        const long middle = (low + high) / 2;
        if (spans[middle].end <= address) low = middle + 1; else high = middle;
    }
    const bool inside =
        low < span_count && spans[low].start <= address && address + bytes <= spans[low].end;
    if (inside && address % alignment == 0) return;
    *fault = {address % alignment ? MISALIGNED : ILLEGAL, bytes};
    jump_to(scheduler);
}

extern "C" {

#define HOOKS(kind, bytes) \
    void __asan_##kind##bytes##_noabort(void* at) { check_access((Word)at, bytes, bytes); }
#define EVERY_WIDTH(kind) \
    HOOKS(kind, 1) HOOKS(kind, 2) HOOKS(kind, 4) HOOKS(kind, 8) HOOKS(kind, 16) \
    void __asan_##kind##N_noabort(void* at, long bytes) { check_access((Word)at, bytes, 1); }
EVERY_WIDTH(load)
EVERY_WIDTH(store)
void __asan_handle_no_return() {}

// As on a GPU, a lane that asks for one past the last gets its own value back.
Word shuffle(Word bits, unsigned source, int line) {
    const unsigned number = threadIdx.x % LANES;
    lanes[number].offered = bits;
    lanes[number].shuffle = line;
    switch_to(scheduler, lanes[number].jump);
    return source < LANES ? lanes[source].published : bits;
}

void run_grid(void (*entry)(const void*), const void* packed, unsigned threads, unsigned blocks,
              unsigned skipped, int backwards, const Span* live, long live_count, Fault* report) {
    kernel = entry, arguments = packed, spans = live, span_count = live_count, fault = report;
    gridDim.x = blocks;
    for (unsigned block = skipped; block < blocks && !fault->cause; ++block) {
        blockIdx.x = backwards ? blocks - 1 - (block - skipped) : block;
        for (unsigned first = 0; first < threads && !fault->cause; first += LANES)
            run_warp(backwards ? threads - LANES - first : first, backwards);
    }
    if (fault->cause)  // the fibers were left in the middle of the kernel
        for (Lane& lane : lanes) lane.has_fiber = false;
}
}
