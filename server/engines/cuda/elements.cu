// Loads and stores for every dtype. cuda/kernels.py puts this ahead of each kernel file, after it defines the types
// TARGET, SOURCE, WORKING and INDEX, and the macros VECTOR_WIDTH and MOVES_BITS.
// No header is included, so NVRTC alone compiles it.

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

template <typename T> __device__ WORKING load(const T* at) { return *at; }
__device__ WORKING load(const BFloat* at) { return __uint_as_float((unsigned)at->bits << 16); }
__device__ WORKING load(const Half* at) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(at->bits));
    return value;
}

template <typename T> __device__ void store(T* at, WORKING value) { *at = value; }
__device__ void store(int* at, WORKING value) { *at = __double2int_rn(value); }
__device__ void store(Half* at, WORKING value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(at->bits) : "f"((float)value)); }
__device__ void store(BFloat* at, WORKING value) {
    unsigned bits = __float_as_uint(value);
    at->bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
