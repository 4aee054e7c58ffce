typedef long long i64;

// One pass reduces [outer, terms, inner] to [outer, parts, inner]. Part p takes terms p, p + parts
// and so on, so neighbouring threads read neighbouring elements even when `inner` is 1.
struct Arguments {
    i64 outer, terms, parts, inner;
    const Source* values;
    const i64* places;  // argmax: the index that each value had at first; null in the first pass
    Value* out_values;
    i64* out_places;
};

// NaN counts as the maximum, and the first of equals wins.
__device__ __forceinline__ bool beats(Value value, i64 place, Value best, i64 best_place) {
    if (best != best) return value != value && place < best_place;
    return value != value || value > best || (value == best && place < best_place);
}

extern "C" __global__ void __launch_bounds__(THREADS) opserve_kernel(const Arguments args) {
    const i64 count = args.outer * args.parts * args.inner, grid = (i64)gridDim.x * THREADS;
    for (i64 at = (i64)blockIdx.x * THREADS + threadIdx.x; at < count; at += grid) {
        const i64 line = at / args.inner, part = line % args.parts;
        const i64 start = line / args.parts * args.terms * args.inner + at % args.inner;
        Value result = 0;
        i64 result_place = 0;
#pragma unroll 4
        for (i64 term = part; term < args.terms; term += args.parts) {
            const i64 from = start + term * args.inner;
            const Value value = args.values[from];
            const i64 place = !FINDS_PLACE ? 0 : args.places ? args.places[from] : term;
            if (ADDS) {
                result += value;
            } else if (term == part || beats(value, place, result, result_place)) {
                result = value;
                result_place = place;
            }
        }
        args.out_values[at] = result;
        if (FINDS_PLACE) args.out_places[at] = result_place;
    }
}
