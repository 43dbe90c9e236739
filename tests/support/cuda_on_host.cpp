// Just enough of CUDA to run a generated kernel on the CPU. A block's threads take turns, and switch while they wait.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

static struct { unsigned x; } blockIdx, threadIdx, gridDim;
static ucontext_t scheduler, threads[1024];
static unsigned running;

template <typename To, typename From> To bits_as(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
inline double __longlong_as_double(long long bits) { return bits_as<double>(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __double2int_rn(double value) { return rint(value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline long long min(long long a, long long b) { return a < b ? a : b; }
#define __expf expf
inline float half_to_float(unsigned short bits) { return bits_as<_Float16>(bits); }
inline float half_of_pair_to_float(unsigned bits, bool is_second) { return half_to_float(bits >> 16 * is_second); }
inline unsigned short float_to_half(float value) { return bits_as<unsigned short>((_Float16)value); }
inline void wait_for_earlier_kernels() {}

struct Barrier {
    unsigned arrived, passed;
    void wait(const unsigned& threads_to_come) {
        ++arrived;
        for (const unsigned before = passed; passed == before;) {
            if (arrived >= threads_to_come) arrived = 0, ++passed;
            swapcontext(&threads[threadIdx.x], &scheduler);
        }
    }
};
static Barrier block_barrier;
inline void __syncthreads() { block_barrier.wait(running); }

template <typename T> T __shfl_xor_sync(unsigned, T value, int bit) {
    static T values[256];
    if (bit >= 32) __builtin_trap();
    values[threadIdx.x] = value;
    __syncthreads();
    value = values[threadIdx.x ^ bit];
    __syncthreads();
    return value;
}

#include "tensor_cores_on_host.cpp"
#include KERNEL

static Arguments given;
static bool has_ended[1024];
static void (*function)(Arguments);
static void run_thread() { function(given), has_ended[threadIdx.x] = true, --running; }

extern "C" void launch(void (*kernel)(Arguments), const Arguments* arguments, unsigned blocks, unsigned block, bool has_barriers, unsigned shared) {
    static char stacks[1024][1 << 16];
    function = kernel, given = *arguments, gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        running = block;
        memset(dynamic_shared, 0xff, dynamic_bytes = shared);
        for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) {
            if (!has_barriers) { function(given); continue; }
            ucontext_t& thread = threads[threadIdx.x];
            getcontext(&thread);
            thread.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
            thread.uc_link = &scheduler;
            makecontext(&thread, run_thread, 0);
            has_ended[threadIdx.x] = false;
        }
        for (bool is_running = has_barriers; is_running;) {
            is_running = false;
            for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x)
                if (!has_ended[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]), is_running = true;
        }
    }
}
