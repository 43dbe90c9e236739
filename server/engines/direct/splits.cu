// The second kernel of a wgrad adds up the SPLITS sums of each weight in a fixed order, so the result is deterministic.

// A block takes TOTALS weights, and calls `store` with the number and the total of each.
template <int WEIGHTS, typename Store> INLINE void add_up_splits(const WORKING* partial, Store store) {
    __shared__ WORKING shared[ADDING_BLOCK];
    wait_for_earlier_kernels();
    constexpr int ADDERS = ADDING_BLOCK / TOTALS;
    const unsigned weight = blockIdx.x * TOTALS + threadIdx.x % TOTALS;
    WORKING total = 0;
#pragma unroll 8
    for (int split = threadIdx.x / TOTALS; split < SPLITS && weight < WEIGHTS; split += ADDERS)
        total += partial[(INDEX)split * WEIGHTS + weight];
    shared[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= TOTALS || weight >= WEIGHTS) return;
    UNROLLED for (int adder = 1; adder < ADDERS; ++adder) total += shared[adder * TOTALS + threadIdx.x];
    store(weight, total);
}
