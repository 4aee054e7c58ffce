// Follows a kernel's source, and runs it over a grid, one thread after another.
//
// -fsanitize=kernel-address makes g++ call a hook before every access through a pointer. The hooks
// here hold each to a GPU's rules: aligned to its own width, and inside a live allocation.
#define UNCHECKED extern "C" __attribute__((no_sanitize_address, optimize("O2")))

typedef unsigned long long Address;
struct Span { Address start, end; };
struct Fault { Address address, bytes; };

static const Span* spans;  // sorted
static long span_count;
static Address stack_top;
static Fault* fault;
static void* escape[5];

UNCHECKED __attribute__((noinline, visibility("hidden")))
void check_access(Address address, Address bytes, Address alignment) {
    if (address < stack_top && address > (Address)__builtin_frame_address(0)) return;
    long low = 0, high = span_count;
    while (low < high) {
        const long middle = (low + high) / 2;
        if (spans[middle].end <= address) low = middle + 1; else high = middle;
    }
    const bool inside =
        low < span_count && spans[low].start <= address && address + bytes <= spans[low].end;
    if (inside && address % alignment == 0) return;
    *fault = {address, bytes};
    __builtin_longjmp(escape, 1);
}

#define HOOKS(kind, bytes) \
    UNCHECKED void __asan_##kind##bytes##_noabort(void* at) { \
        check_access((Address)at, bytes, bytes); \
    }
#define EVERY_WIDTH(kind) \
    HOOKS(kind, 1) HOOKS(kind, 2) HOOKS(kind, 4) HOOKS(kind, 8) HOOKS(kind, 16) \
    UNCHECKED void __asan_##kind##N_noabort(void* at, long bytes) { \
        check_access((Address)at, bytes, 1); \
    }
EVERY_WIDTH(load)
EVERY_WIDTH(store)
UNCHECKED void __asan_handle_no_return() {}

UNCHECKED long arguments_size() { return sizeof(Arguments); }

UNCHECKED void run_grid(const void* packed, unsigned blocks, unsigned skipped, int backwards,
                        const Span* live, long live_count, Fault* report) {
    Arguments arguments;
    memcpy(&arguments, packed, sizeof(arguments));
    spans = live, span_count = live_count, fault = report;
    stack_top = (Address)__builtin_frame_address(0) + 4096 + 2 * sizeof(Arguments);
    gridDim.x = blocks;
    if (__builtin_setjmp(escape)) return;
    for (unsigned block = skipped; block < blocks; ++block)
        for (unsigned thread = 0; thread < BLOCK_THREADS; ++thread) {
            blockIdx.x = backwards ? blocks - 1 - (block - skipped) : block;
            threadIdx.x = backwards ? BLOCK_THREADS - 1 - thread : thread;
            opserve_kernel(arguments);
        }
}
