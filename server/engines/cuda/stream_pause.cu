// Keeps the stream waiting while the host enqueues the work behind it, which then runs with no gaps.

// Mirrored in gate.py. `opened` is in host memory.
struct Arguments {
    const volatile unsigned long long* opened;
    unsigned long long ticket, nanoseconds;
};

__device__ unsigned long long now() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time));
    return time;
}

// It gives up in time, because enqueueing may itself wait for the stream.
extern "C" __global__ void wait_at_gate(const Arguments a) {
    if (threadIdx.x) return;
    const unsigned long long start = now();
    while (*a.opened < a.ticket && now() - start < a.nanoseconds) {}
}
