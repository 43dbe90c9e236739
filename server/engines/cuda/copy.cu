// The strided copy that rewrites are made of. A block has 256 threads.

#define MAX_AXES 8
#define SQUARE 64

// Strides count elements. n / size is (n + the high half of n * magic) >> shift, for n below 2^31.
struct Axis { long long size, target, source, addend; unsigned magic, shift; };

// Axes run from the innermost of the target outwards. Mirrored in copies.py.
struct Arguments {
    TARGET* target;
    const SOURCE* source;
    const TARGET* addend;
    long long count, rank, negate, has_activation, sigmoid;
    double slope, low, high;
    Axis axes[MAX_AXES];
    long long tf32_offsets[2];
};

struct Offsets { long long target, source, addend; };

template <typename T> struct alignas(VECTOR_WIDTH * sizeof(T)) Pack { T element[VECTOR_WIDTH]; };

// Divides `rest` by the axis's size, and returns the remainder: the position along that axis.
__device__ __forceinline__ INDEX next_position(const Axis& axis, INDEX& rest) {
    const INDEX whole = rest;
    rest = sizeof(INDEX) == 4 ? (whole + __umulhi((unsigned)whole, axis.magic)) >> axis.shift : whole / axis.size;
    return whole - rest * (INDEX)axis.size;
}

__device__ __forceinline__ Offsets locate(const Arguments& a, INDEX rest, int first_axis) {
    Offsets at = {0, 0, 0};
#pragma unroll
    for (int i = first_axis; i < MAX_AXES; ++i) {
        if (i >= a.rank) break;
        const long long position = next_position(a.axes[i], rest);
        at.target += position * a.axes[i].target;
        at.source += position * a.axes[i].source;
        at.addend += position * a.axes[i].addend;
    }
    return at;
}

__device__ __forceinline__ TARGET combined(const Arguments& a, SOURCE source, const TARGET* addend) {
#if MOVES_BITS
    return source;
#else
    WORKING value = load(&source);
    if (a.negate) value = -value;
    if (a.addend) value += load(addend);
#ifdef GATE
    value = GATE(value);
#else
    if (a.sigmoid) {
        value = 1 / (1 + exp(-value));
    } else if (a.has_activation) {
        // These comparisons let a NaN through.
        if (value < 0) value *= (WORKING)a.slope;
        if (value < (WORKING)a.low) value = a.low;
        if (value > (WORKING)a.high) value = a.high;
    }
#endif
    TARGET result;
    store(&result, value);
    return result;
#endif
}

__device__ __forceinline__ void put(const Arguments& a, TARGET* at, Pack<TARGET> values) {
#ifdef SPLITS_TF32
    Pack<float> finite, trailing;
#pragma unroll
    for (int k = 0; k < VECTOR_WIDTH; ++k) {
        // The bits are cut, since rounding could overflow. A NaN is written anew, since its cut could be an infinity.
        const float value = values.element[k], leading = __uint_as_float(__float_as_uint(value) & 0xffffe000);
        const float rest = __uint_as_float(__float_as_uint(value - leading) & 0xffffe000);
        finite.element[k] = isfinite(value) ? leading : 0;
        trailing.element[k] = isfinite(value) ? rest : 0;
        values.element[k] = isnan(value) ? __uint_as_float(0x7fc00000) : leading;
    }
    *(Pack<float>*)(at + a.tf32_offsets[0]) = finite;
    *(Pack<float>*)(at + a.tf32_offsets[1]) = trailing;
#endif
    *(Pack<TARGET>*)at = values;
}

// Each thread copies packs of VECTOR_WIDTH elements. The size of axis 0 and `count` are in packs.
// An addend whose stride along axis 0 is 0 is broadcast over the pack.
extern "C" __global__ void elementwise(const Arguments a) {
    wait_for_earlier_kernels();
    for (long long i = (long long)blockIdx.x * 256 + threadIdx.x; i < a.count; i += (long long)gridDim.x * 256) {
        const Offsets at = locate(a, i, 0);
        const Pack<SOURCE> source = *(const Pack<SOURCE>*)(a.source + at.source);
        Pack<TARGET> addend = {}, target;
        if (!MOVES_BITS && a.addend && a.axes[0].addend) {
            addend = *(const Pack<TARGET>*)(a.addend + at.addend);
        } else if (!MOVES_BITS && a.addend) {
            const TARGET repeated = a.addend[at.addend];
#pragma unroll
            for (int k = 0; k < VECTOR_WIDTH; ++k) addend.element[k] = repeated;
        }
#pragma unroll
        for (int k = 0; k < VECTOR_WIDTH; ++k)
            target.element[k] = combined(a, source.element[k], &addend.element[k]);
        put(a, a.target + at.target, target);
    }
}

#if VECTOR_WIDTH == 1
// Copies a source whose innermost axis is axis 1. Squares pass through shared memory, so that both reads and writes
// are coalesced. The magic numbers of axes 0 and 1 divide by their counts of squares, and `count` is the total.
extern "C" __global__ void transposing(const Arguments a) {
    __shared__ SOURCE square[SQUARE][SQUARE + (sizeof(SOURCE) < 4 ? 4 / sizeof(SOURCE) : 1)];
    wait_for_earlier_kernels();
    const int column = threadIdx.x % SQUARE, row = threadIdx.x / SQUARE, rows = 256 / SQUARE;
    const Axis across = a.axes[0], down = a.axes[1];
    for (long long i = blockIdx.x; i < a.count; i += gridDim.x) {
        INDEX rest = i;
        const long long first0 = next_position({(across.size + SQUARE - 1) / SQUARE, 0, 0, 0, across.magic, across.shift}, rest) * (long long)SQUARE;
        const long long first1 = next_position({(down.size + SQUARE - 1) / SQUARE, 0, 0, 0, down.magic, down.shift}, rest) * (long long)SQUARE;
        const int size0 = min(across.size - first0, (long long)SQUARE), size1 = min(down.size - first1, (long long)SQUARE);
        const Offsets at = locate(a, rest, 2);

        const SOURCE* source = a.source + at.source + (first0 + row) * across.source + (first1 + column) * down.source;
        // All loads start before any is needed.
        SOURCE held[SQUARE / rows] = {};
#pragma unroll
        for (int r = 0; r < SQUARE / rows; ++r, source += rows * across.source)
            if (row + r * rows < size0 && column < size1) held[r] = *source;
#pragma unroll
        for (int r = 0; r < SQUARE / rows; ++r) square[row + r * rows][column] = held[r];
        __syncthreads();

        TARGET* target = a.target + at.target + (first0 + column) * across.target + (first1 + row) * down.target;
        const TARGET* addend = a.addend + at.addend + (first0 + column) * across.addend + (first1 + row) * down.addend;
#pragma unroll
        for (int r = row; r < SQUARE + row; r += rows, target += rows * down.target, addend += rows * down.addend)
            if (column < size0 && r < size1) put(a, target, {combined(a, square[column][r], addend)});
        __syncthreads();
    }
}
#endif
