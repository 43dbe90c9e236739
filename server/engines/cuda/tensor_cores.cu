// The inline PTX for tensor cores and what feeds them. Dynamic shared memory is addressed by byte offsets.

extern __shared__ __align__(128) char dynamic_shared[];

template <typename T> INLINE T& shared_at(int offset) { return *(T*)(dynamic_shared + offset); }
INLINE unsigned shared_address(int offset) { return (unsigned)__cvta_generic_to_shared(dynamic_shared) + offset; }

// Starts to copy 16 bytes, or to write as many zeros. `finish_copies` waits for all but the latest groups.
#if __CUDA_ARCH__ >= 800
INLINE void start_copy(int to, const void* from, bool is_inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(shared_address(to)), "l"(from), "r"(is_inside ? 16 : 0) : "memory");
}
INLINE void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATEST> INLINE void finish_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(LATEST) : "memory"); }
#else
INLINE void start_copy(int to, const void* from, bool is_inside) { shared_at<uint4>(to) = is_inside ? *(const uint4*)from : uint4{}; }
INLINE void end_group_of_copies() {}
template <int LATEST> INLINE void finish_copies() {}
#endif

// A warp loads four 8x8 matrices of 16-bit elements. Lane i says where row i % 8 of matrix i / 8 is.
#define LOAD_MATRICES(name, option) INLINE void name(unsigned* to, int row) { \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory"); }
LOAD_MATRICES(load_matrices, "")
LOAD_MATRICES(load_transposed_matrices, ".trans")

// A warp adds a 16x8 product to `sums`. The last argument gives the elements' type, where float means TF32.
#define MULTIPLY_MATRICES(type, shape, name) INLINE void multiply_matrices(float* sums, const unsigned* a, const unsigned* b, type) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." name "." name ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); }
#if __CUDA_ARCH__ >= 800
MULTIPLY_MATRICES(Half, "m16n8k16", "f16")
MULTIPLY_MATRICES(BFloat, "m16n8k16", "bf16")
MULTIPLY_MATRICES(float, "m16n8k8", "tf32")
#else
INLINE void multiply_matrices(float* sums, const unsigned* a, const unsigned* b, Half) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
}
#endif
