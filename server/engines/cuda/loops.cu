// What generated kernels share. cuda/loop_source.py first defines INDEX, UNSIGNED, LANE_COUNT and BLOCK.

#define LANES _Pragma("unroll") for (int lane = 0; lane < LANE_COUNT; ++lane)

template <typename T> struct alignas(sizeof(T) * LANE_COUNT < 16 ? sizeof(T) * LANE_COUNT : 16) Pack {
    T element[LANE_COUNT];
};

INLINE bool below(INDEX position, INDEX extent) { return (UNSIGNED)position < (UNSIGNED)extent; }
INLINE INDEX clamped(INDEX position, INDEX last) { return position < 0 ? 0 : position > last ? last : position; }

// Combines the values of the threads whose numbers differ only in the bits from FIRST up to END. Each gets the result.
template <int FIRST, int END, int COUNT, typename T, typename Function>
INLINE void combine_threads(T* values, void* scratch, Function function) {
#pragma unroll
    for (int bit = FIRST; bit < END && bit < 32; bit *= 2) {
#pragma unroll
        for (int k = 0; k < COUNT; ++k) values[k] = function(values[k], __shfl_xor_sync(~0u, values[k], bit));
    }
    constexpr int STEP = FIRST < 32 ? 32 : FIRST;
    if (STEP < END) {
        T* shared = (T*)scratch;
#pragma unroll
        for (int k = 0; k < COUNT; ++k) shared[k * BLOCK + threadIdx.x] = values[k];
        __syncthreads();
        const int first = threadIdx.x & ~(END - STEP);
#pragma unroll
        for (int k = 0; k < COUNT; ++k) {
            values[k] = shared[k * BLOCK + first];
#pragma unroll
            for (int other = STEP; other < END; other += STEP)
                values[k] = function(values[k], shared[k * BLOCK + first + other]);
        }
        __syncthreads();
    }
}
