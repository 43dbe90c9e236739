// Loads and stores for the hand-written kernels. cuda/kernels.py puts this ahead of each such file, after it defines the
// types TARGET, SOURCE, WORKING and INDEX, and the macros VECTOR_WIDTH and MOVES_BITS.

template <typename T> __device__ WORKING load(const T* at) { return widen(*at); }

template <typename T> __device__ void store(T* at, WORKING value) { *at = Narrow<T>::of(value); }
__device__ void store(int* at, WORKING value) { *at = __double2int_rn(value); }
