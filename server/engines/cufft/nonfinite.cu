// Keeps NaNs and infinities out of an FFT, and sets the results that depend on them to NaN; see ../fourier.py.
// Marks are one bit for each point of a signal, and each plane of them starts a new word. A block has 256 threads.

#define MAX_SHIFTS 40
#define WHOLE_WARP 0xffffffffu
#define WORDS_AT_ONCE 4

// VECTOR_WIDTH is 2 in a complex signal.
struct alignas(VECTOR_WIDTH * sizeof(TARGET)) Point { TARGET part[VECTOR_WIDTH]; };

// The structures after Header are mirrored in nonfinite.py. The header and the marks are zero before mask_nonfinite runs.
struct Header { unsigned found, arrivals; };

struct MaskArguments {
    Point* signal;
    Header* header;
    unsigned* marks;
    // Past its first `used` points, a signal is zero.
    long long planes, points, words, used;
};

// One warp takes a few words at a time, one thread for each point.
// A kernel named just "mask" crashes the assembler for GPUs before sm_90.
extern "C" __global__ void mask_nonfinite(const MaskArguments a) {
    const unsigned warp_thread = threadIdx.x % 32, runs = (a.used + 32 * WORDS_AT_ONCE - 1) / (32 * WORDS_AT_ONCE);
    for (unsigned i = blockIdx.x * 8 + threadIdx.x / 32; i < a.planes * runs; i += gridDim.x * 8) {
        const unsigned plane = i / runs, first = i % runs * WORDS_AT_ONCE;
        Point* signal = a.signal + plane * a.points;
        Point values[WORDS_AT_ONCE];
#pragma unroll
        for (int k = 0; k < WORDS_AT_ONCE; ++k) {
            const unsigned point = (first + k) * 32 + warp_thread;
            values[k] = point < a.used ? signal[point] : Point{};
        }
        unsigned mine = 0;
#pragma unroll
        for (int k = 0; k < WORDS_AT_ONCE; ++k) {
            const bool bad = !isfinite(values[k].part[0]) || !isfinite(values[k].part[VECTOR_WIDTH - 1]);
            if (bad) signal[(first + k) * 32 + warp_thread] = Point{};
            const unsigned word = __ballot_sync(WHOLE_WARP, bad);
            if (warp_thread == k) mine = word;
        }
        if (mine) a.marks[plane * a.words + first + warp_thread] = mine;
        if (mine && !a.header->found) a.header->found = 1;
    }
}

// As in spectra.cu, result[g, p, q] sums left[g, p, j] * right[g, q, j] over j. `row` is the stride of p or q.
struct Operand {
    Header* header;
    const unsigned* marks;
    long long g, row, j;
    // If set, every point of a result takes the first point's mark, into which the shifts have gathered all others.
    long long whole_plane;
    long long shift_count, shifts[MAX_SHIFTS];
};

struct SpreadArguments {
    Point* result;
    unsigned* scratch;
    long long points, words, groups, ps, qs, js, result_g, result_p, result_q;
    Operand operands[2];
};

// The launch is cooperative, so all blocks are running.
__device__ void wait_for_all_blocks(unsigned* arrivals, unsigned& expected) {
    __syncthreads();
    expected += gridDim.x;
    if (threadIdx.x == 0) {
        __threadfence();
        atomicAdd(arrivals, 1);
        while (*(volatile unsigned*)arrivals < expected) {}
        __threadfence();
    }
    __syncthreads();
}

// Other blocks wrote these words, so the load bypasses the first-level cache.
__device__ unsigned word_at(const unsigned* plane, int word, int words) {
    return word >= 0 && word < words ? __ldcg(plane + word) : 0;
}

extern "C" __global__ void __launch_bounds__(256, 4) spread(const __grid_constant__ SpreadArguments a) {
    const unsigned thread = blockIdx.x * 256 + threadIdx.x, threads = gridDim.x * 256;
    const unsigned warp_thread = threadIdx.x % 32;
    const unsigned words = a.words, ps = a.ps, qs = a.qs;
    // The right operand is never a filter, whose header would outlast the run.
    unsigned* arrivals = &a.operands[1].header->arrivals;
    unsigned expected = 0;
    for (int side = 0; side < 2; ++side) {
        const Operand& operand = a.operands[side];
        if (!operand.header->found) continue;
        const unsigned rows = side ? qs : ps, count = a.groups * rows * words;
        unsigned *marks = a.scratch, *next = a.scratch + count;

        for (unsigned i = thread; i < count; i += threads) {
            const unsigned plane = i / words;
            const unsigned* from = operand.marks + (plane / rows * operand.g + plane % rows * operand.row) * words + i % words;
            unsigned any = 0;
            for (long long j = 0; j < a.js; ++j) any |= from[j * operand.j * words];
            marks[i] = any;
        }
        wait_for_all_blocks(arrivals, expected);

        for (int step = 0; step < operand.shift_count; ++step) {
            const int whole_words = operand.shifts[step] >> 5, bits = operand.shifts[step] & 31;
#pragma unroll 4
            for (unsigned i = thread; i < count; i += threads) {
                const int word = i % words, from = word + whole_words;
                const unsigned* plane = marks + (i - word);
                next[i] = __ldcg(plane + word) | __funnelshift_r(word_at(plane, from, words), word_at(plane, from + 1, words), bits);
            }
            unsigned* const done = next;
            next = marks, marks = done;
            wait_for_all_blocks(arrivals, expected);
        }

        // Each thread reads one word, and then the warp writes each word's points together.
        const unsigned result_words = a.groups * ps * qs * words;
        for (unsigned i = thread; i - warp_thread < result_words; i += threads) {
            const unsigned word = i % words, q = i / words % qs, p = i / words / qs % ps, g = i / words / qs / ps;
            unsigned mine = 0;
            if (i < result_words) {
                const unsigned* plane = marks + (g * rows + (side ? q : p)) * words;
                mine = operand.whole_plane ? 0 - (__ldcg(plane) & 1) : __ldcg(plane + word);
                const long long remaining = a.points - word * 32ll;
                if (remaining < 32) mine &= (1u << remaining) - 1;
            }
            const long long start = (g * a.result_g + p * a.result_p + q * a.result_q) * a.points + word * 32ll;
            for (unsigned todo = __ballot_sync(WHOLE_WARP, mine); todo; todo &= todo - 1) {
                const int owner = __ffs(todo) - 1;
                const long long at = __shfl_sync(WHOLE_WARP, start, owner) + warp_thread;
                if (__shfl_sync(WHOLE_WARP, mine, owner) >> warp_thread & 1)
                    a.result[at].part[0] = a.result[at].part[VECTOR_WIDTH - 1] = __int_as_float(0x7fc00000);
            }
        }
        wait_for_all_blocks(arrivals, expected);
    }
}
