// Pooling of an (outer, depth, height, width, inner) tensor. A block has 256 threads.

// A float32 sum of more like-signed terms than this drifts, so a thread adds up partial sums.
#define MAX_PARTIAL_TAPS 1024

template <int BYTES> struct SignedOf { typedef int type; };
template <> struct SignedOf<8> { typedef long long type; };
typedef SignedOf<sizeof(INDEX)>::type POSITION;

struct Axis { long long x_size, y_size, taps, stride, dilation, before, after; };

// Mirrored in pooling.py. `inner` and `count` (the size of y) are in packs. `parts` threads share one window.
struct Arguments {
    TARGET* y;
    const SOURCE* x;
    long long count, inner, parts, takes_max, counts_padding;
    Axis axes[3];
};

template <typename T> struct alignas(VECTOR_WIDTH * sizeof(T)) Pack { T element[VECTOR_WIDTH]; };

struct Run { POSITION first, count; };

// The taps of the window at `start` that lie from `low` up to `high`.
__device__ __forceinline__ Run within(const Axis& axis, POSITION start, POSITION low, POSITION high) {
    const POSITION step = axis.dilation;
    POSITION skipped = max(low - start, (POSITION)0), end = max(high - start, (POSITION)0);
    if (step > 1) skipped = (skipped + step - 1) / step, end = (end + step - 1) / step;
    return {start + skipped * step, max(min(end, (POSITION)axis.taps) - skipped, (POSITION)0)};
}

// Unlike fmax, this maximum propagates a NaN.
__device__ __forceinline__ WORKING merged(bool takes_max, WORKING so_far, WORKING value) {
    return takes_max ? (value > so_far || value != value ? value : so_far) : so_far + value;
}

extern "C" __global__ void pool(const Arguments a) {
    __shared__ WORKING shared[VECTOR_WIDTH][256];
    wait_for_earlier_kernels();
    const int parts = a.parts, windows = 256 / parts;
    // Neighbouring threads read neighbouring memory: other channels if those are innermost, and else other taps.
    const int part = a.inner > 1 ? threadIdx.x / windows : threadIdx.x % parts;
    const int window = a.inner > 1 ? threadIdx.x % windows : threadIdx.x / parts;
    const int next_part = a.inner > 1 ? windows : 1;
    const bool takes_max = a.takes_max;
    for (long long base = (long long)blockIdx.x * windows; base < a.count; base += (long long)gridDim.x * windows) {
        const bool is_live = base + window < a.count;
        INDEX rest = is_live ? base + window : base;
        const POSITION channel = rest % (INDEX)a.inner;
        rest /= (INDEX)a.inner;
        Run runs[3];
        WORKING divisor = 1;
#pragma unroll
        for (int i = 2; i >= 0; --i) {
            const Axis& axis = a.axes[i];
            const POSITION start = (POSITION)(rest % (INDEX)axis.y_size) * (POSITION)axis.stride - (POSITION)axis.before;
            rest /= (INDEX)axis.y_size;
            runs[i] = within(axis, start, 0, axis.x_size);
            divisor *= (a.counts_padding ? within(axis, start, -axis.before, axis.x_size + axis.after) : runs[i]).count;
        }

        const WORKING identity = takes_max ? __int_as_float(0xff800000) : 0;
        const POSITION taps = runs[0].count * runs[1].count * runs[2].count;
        POSITION at[3] = {0, 0, part};
        WORKING result[VECTOR_WIDTH], partial[VECTOR_WIDTH];
#pragma unroll
        for (int k = 0; k < VECTOR_WIDTH; ++k) result[k] = identity;
        for (POSITION tap = part; tap < taps;) {
#pragma unroll
            for (int k = 0; k < VECTOR_WIDTH; ++k) partial[k] = identity;
            for (const POSITION end = min(taps, tap + MAX_PARTIAL_TAPS * parts); tap < end; tap += parts, at[2] += parts) {
#pragma unroll
                for (int i = 2; i > 0; --i) {
                    if (at[i] == runs[i].count) at[i] = 0, ++at[i - 1];
                    else if (at[i] > runs[i].count) at[i - 1] += at[i] / runs[i].count, at[i] %= runs[i].count;
                }
                POSITION index = rest;
#pragma unroll
                for (int i = 0; i < 3; ++i)
                    index = index * (POSITION)a.axes[i].x_size + runs[i].first + at[i] * (POSITION)a.axes[i].dilation;
                const Pack<SOURCE> pack = ((const Pack<SOURCE>*)a.x)[index * (POSITION)a.inner + channel];
#pragma unroll
                for (int k = 0; k < VECTOR_WIDTH; ++k)
                    partial[k] = merged(takes_max, partial[k], load(&pack.element[k]));
            }
#pragma unroll
            for (int k = 0; k < VECTOR_WIDTH; ++k) result[k] = merged(takes_max, result[k], partial[k]);
        }

        for (int half = parts / 2; half; half /= 2) {
#pragma unroll
            for (int k = 0; k < VECTOR_WIDTH; ++k) shared[k][threadIdx.x] = result[k];
            __syncthreads();
            if (part < half) {
#pragma unroll
                for (int k = 0; k < VECTOR_WIDTH; ++k)
                    result[k] = merged(takes_max, result[k], shared[k][threadIdx.x + half * next_part]);
            }
            __syncthreads();
        }
        if (is_live && part == 0) {
            Pack<TARGET> pack;
#pragma unroll
            for (int k = 0; k < VECTOR_WIDTH; ++k)
                store(&pack.element[k], takes_max ? result[k] : result[k] / divisor);
            ((Pack<TARGET>*)a.y)[base + window] = pack;
        }
    }
}
