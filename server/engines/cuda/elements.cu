// Loads and stores for the hand-written kernels. cuda/kernels.py puts this ahead of each such file, after it defines the
// types TARGET, SOURCE, WORKING and INDEX, and the macros VECTOR_WIDTH and MOVES_BITS.

template <typename T> __device__ WORKING load(const T* at) { return widen(*at); }

template <typename T> __device__ void store(T* at, WORKING value) { *at = Narrow<T>::of(value); }
__device__ void store(int* at, WORKING value) { *at = __double2int_rn(value); }

// The twin of `truncated` in core/conversion.py. A direct cast would saturate, where SciPy's wraps around.
__device__ Int64 truncated(WORKING value) { return value + copysign(0x1p-20, (double)value); }
__device__ void store(unsigned char* at, WORKING value) { *at = truncated(value); }
__device__ void store(unsigned short* at, WORKING value) { *at = truncated(value); }
__device__ void store(short* at, WORKING value) { *at = truncated(value); }
