// The strided copy that rewrites are made of.

#define MAX_AXES 8

// Axes run from the innermost of the target outwards, and strides count elements. Mirrored in copies.py.
struct Arguments {
    TARGET* target;
    const SOURCE* source;
    const TARGET* addend;
    long long count, rank, negate, relu;
    long long size[MAX_AXES], target_stride[MAX_AXES], source_stride[MAX_AXES], addend_stride[MAX_AXES];
};

struct Offsets { long long target, source, addend; };

__device__ __forceinline__ Offsets locate(const Arguments& a, INDEX rest, int first_axis) {
    Offsets at = {0, 0, 0};
#pragma unroll
    for (int axis = 0; axis < MAX_AXES; ++axis) {
        if (axis >= first_axis && axis < a.rank) {
            long long position = axis + 1 == a.rank ? rest : rest % (INDEX)a.size[axis];
            if (axis + 1 < a.rank) rest /= (INDEX)a.size[axis];
            at.target += position * a.target_stride[axis];
            at.source += position * a.source_stride[axis];
            at.addend += position * a.addend_stride[axis];
        }
    }
    return at;
}

__device__ __forceinline__ void finish(const Arguments& a, WORKING value, long long target, long long addend) {
    if (a.negate) value = -value;
    if (a.addend) value += load(a.addend + addend);
    // Written so that a NaN stays.
    if (a.relu && value < 0) value = 0;
    store(a.target + target, value);
}

// `count` is the number of elements.
extern "C" __global__ void elementwise(const Arguments a) {
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < a.count; i += (long long)gridDim.x * blockDim.x) {
        Offsets at = locate(a, i, 0);
        finish(a, load(a.source + at.source), at.target, at.addend);
    }
}

// For a source whose innermost axis is axis 1: squares pass through shared memory, so that both the reads and
// the writes are coalesced. `count` is the number of squares, and a block has 256 threads.
extern "C" __global__ void transposing(const Arguments a) {
    __shared__ WORKING square[32][33];
    const INDEX across = (a.size[0] + 31) / 32, down = (a.size[1] + 31) / 32;
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32;
    for (long long i = blockIdx.x; i < a.count; i += gridDim.x) {
        const long long first0 = (INDEX)i % across * 32ll, first1 = (INDEX)i / across % down * 32ll;
        const Offsets at = locate(a, (INDEX)i / across / down, 2);
#pragma unroll
        for (int r = row; r < 32; r += 8) {
            const long long p0 = first0 + r, p1 = first1 + lane;
            if (p0 < a.size[0] && p1 < a.size[1])
                square[r][lane] = load(a.source + at.source + p0 * a.source_stride[0] + p1 * a.source_stride[1]);
        }
        __syncthreads();
#pragma unroll
        for (int r = row; r < 32; r += 8) {
            const long long p0 = first0 + lane, p1 = first1 + r;
            if (p0 < a.size[0] && p1 < a.size[1])
                finish(a, square[lane][r], at.target + p0 * a.target_stride[0] + p1 * a.target_stride[1],
                       at.addend + p0 * a.addend_stride[0] + p1 * a.addend_stride[1]);
        }
        __syncthreads();
    }
}
