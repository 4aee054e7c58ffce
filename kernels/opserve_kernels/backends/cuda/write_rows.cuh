// The rows are [any, indices, inner], and the result starts as the table. An item is one share of
// the places out[a, :, b]. No two threads write to the same place, so the last of equals stays.
struct Arguments {
    i64 first, end, indices, inner, count;
    View<Value> rows;
    View<Index> index;
    View<Value> out;
    i64 shares;  // a power of 2
};

extern "C" __global__ void __launch_bounds__(THREADS) opserve_kernel(const Arguments args) {
    FOR_EACH_ITEM(item, 1) {
        const i64 line = item / args.inner, b = item % args.inner;
        const i64 a = line / args.shares, share = line % args.shares;
        for (i64 j = 0; j < args.indices; ++j) {
            const i64 place = element(args.index, a, j, b);
            if (place >= 0 && place < args.count && (place & (args.shares - 1)) == share)
                element(args.out, a, place, b) = element(args.rows, a, j, b);
        }
    }
}
