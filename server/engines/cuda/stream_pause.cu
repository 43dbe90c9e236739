// Keeps the stream waiting while the host enqueues the work behind it, which then runs with no gaps.

// Mirrored in stream_pause.py. `resumed` is in host memory.
struct Arguments {
    const volatile unsigned long long* resumed;
    unsigned long long pause_number, nanoseconds;
};

__device__ unsigned long long now() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time));
    return time;
}

// The wait has a time limit, because enqueueing may itself wait for the stream.
extern "C" __global__ void wait_for_resume(const Arguments a) {
    if (threadIdx.x) return;
    const unsigned long long start = now();
    while (*a.resumed < a.pause_number && now() - start < a.nanoseconds) {}
}
