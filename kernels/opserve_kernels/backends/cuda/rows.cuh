template <typename T>
struct View {
    T* data;
    Layout along, across;  // within a row, and from row to row
};

// The rows come in groups of `terms`, which are cut into bands. The columns are cut into spans.
struct Rows {
    i64 columns, spans, terms, bands;
};

// Where one band crosses one span. A crew of threads does it a row at a time.
struct Patch {
    i64 band, span, top, bottom, left, right;
};

INLINE Patch find_patch(const Rows& rows, i64 number) {
    Patch patch;
    patch.band = number / rows.spans;
    patch.span = number % rows.spans;
    const i64 group_top = patch.band / rows.bands * rows.terms;
    patch.top = group_top + patch.band % rows.bands * BAND;
    patch.bottom = smaller(patch.top + BAND, group_top + rows.terms);
    patch.left = patch.span * SPAN;
    patch.right = smaller(patch.left + SPAN, rows.columns);
    return patch;
}

// Folds the upper half of a warp's lanes onto the lower, until lane 0 has the row's total.
template <typename Reducer, typename T>
INLINE void finish_row(T* stored, T total) {
#pragma unroll
    for (int half = CREW / 2; half; half /= 2)
        total = Reducer::combine(total, __shfl_down_sync(0xFFFFFFFFu, total, half));
    if (threadIdx.x % CREW == 0) *stored = total;
}

// A thread that works alone has one column, whose total stays in a register. In a warp it has too
// many for that, so they stay in memory.
template <typename Reducer, typename T>
INLINE void add_to_column(T* stored, T& total, T term, i64 row, const Patch& patch) {
    if (CREW > 1) total = row == patch.top ? Reducer::neutral() : *stored;
    total = Reducer::combine(total, term);
    if (CREW > 1 || row + 1 == patch.bottom) *stored = total;
}
