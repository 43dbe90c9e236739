// As much of HIP and of OpenCL C as it takes for g++ to compile MIOpen's portable kernels unchanged.
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "kernel.h"

static position here;

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;
using half = _Float16;

#ifdef IS_OPENCL

// compiler.py looks for these two words.
#define __kernel KERNEL
#define kernel KERNEL
#define __local LOCAL
#define local LOCAL
#define __global
#define global
#define restrict __restrict__
#define CLK_LOCAL_MEM_FENCE 0
#define barrier(fence) here.barrier()

inline size_t along(triple sizes, int axis) { return axis == 0 ? sizes.x : axis == 1 ? sizes.y : sizes.z; }
inline size_t get_local_id(int axis) { return along(here.thread, axis); }
inline size_t get_group_id(int axis) { return along(here.block, axis); }
inline size_t get_local_size(int axis) { return along(here.threads, axis); }
inline size_t get_num_groups(int axis) { return along(here.blocks, axis); }
inline size_t get_global_size(int axis) { return get_num_groups(axis) * get_local_size(axis); }
inline size_t get_global_id(int axis) { return get_group_id(axis) * get_local_size(axis) + get_local_id(axis); }

template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T min(T a, T b) { return b < a ? b : a; }
inline float exp(float x) { return __builtin_expf(x); }
inline float log(float x) { return __builtin_logf(x); }
// A GPU multiplies only the low 24 bits.
inline int low_24(int x) { return (int)((unsigned)x << 8) >> 8; }
inline int mul24(int a, int b) { return low_24(a) * low_24(b); }
inline int mad24(int a, int b, int c) { return mul24(a, b) + c; }

template <class T, int N> struct lanes { T lane[N]; };
using float2 = lanes<float, 2>;
using float4 = lanes<float, 4>;
using half2 = lanes<half, 2>;
using half4 = lanes<half, 4>;

// Only so that the helpers for bfloat16 compile: C++ reads OpenCL's (ushort2)(a, b) as a cast of b.
struct ushort2 {
    ushort lo, hi;
    ushort2() = default;
    ushort2(ushort) { __builtin_trap(); }
};

#else

#define __global__ KERNEL
#define __device__
#define __host__
#define threadIdx here.thread
#define blockIdx here.block
#define blockDim here.threads
#define gridDim here.blocks

struct ushort2 { ushort x, y; };
inline ushort2 make_ushort2(ushort x, ushort y) { return {x, y}; }
inline half __float2half(float x) { return x; }
inline float __half2float(half x) { return x; }

#endif

// A launch packs the arguments as the members of a struct would lie.
template <auto Kernel, class... Parameters> struct unpacking {
    template <class T> static T take(const char *arguments, size_t &offset) {
        offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
        return *reinterpret_cast<const T *>(arguments + offset - sizeof(T));
    }

    struct call {
        call(Parameters... values) { Kernel(values...); }
    };

    static void run_thread(const char *arguments) {
        size_t offset = 0;
        // Braces evaluate from left to right.
        call{take<Parameters>(arguments, offset)...};
    }
};

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T *> = true;

template <class T> void add_parameter(entry &described) {
    size_t offset = (described.argument_bytes + alignof(T) - 1) / alignof(T) * alignof(T);
    if (is_pointer<T>) described.pointer_offsets[described.pointers++] = offset;
    described.argument_bytes = offset + sizeof(T);
}

template <auto Kernel, class... Parameters> entry describe(void (*)(Parameters...), bool has_barriers) {
    entry described{unpacking<Kernel, Parameters...>::run_thread, &here, has_barriers};
    (add_parameter<Parameters>(described), ...);
    return described;
}
