// cuDNN takes log(sum), where the row's maximum adds 1 to the sum, so a log-probability near zero loses its digits.
// This kernel recomputes the result at each row's maximum as -log1p(the rest of the sum).

// Mirrored in plans.py. `row_threads` is how many threads share a row: 1, or a warp's 32.
struct Arguments {
    TARGET* y;
    const SOURCE* x;
    long long rows, length, inner, row_threads;
};

extern "C" __global__ void refine_peak(const Arguments a) {
    const int thread = threadIdx.x % a.row_threads;
    const long long first = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / a.row_threads;
    for (long long row = first; row < a.rows; row += (long long)gridDim.x * blockDim.x / a.row_threads) {
        const long long start = row / a.inner * a.length * a.inner + row % a.inner;
        WORKING peak = load(a.x + start);
        long long at = 0;
        for (long long i = thread; i < a.length; i += a.row_threads) {
            const WORKING value = load(a.x + start + i * a.inner);
            if (value > peak) peak = value, at = i;
        }
        for (int step = a.row_threads / 2; step; step /= 2) {
            const WORKING value = __shfl_xor_sync(~0u, peak, step);
            const long long i = __shfl_xor_sync(~0u, at, step);
            if (value > peak || (value == peak && i < at)) peak = value, at = i;
        }
        WORKING rest = peak - peak;  // NaN for an infinite peak, which leaves cuDNN's result alone.
        for (long long i = thread; i < a.length; i += a.row_threads)
            if (i != at) rest += exp(load(a.x + start + i * a.inner) - peak);
        for (int step = a.row_threads / 2; step; step /= 2) rest += __shfl_xor_sync(~0u, rest, step);
        if (thread == 0 && rest < 1) store(a.y + start + at * a.inner, 0 - log1p(rest));
    }
}
