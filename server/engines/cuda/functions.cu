// The element types, and the twins of the functions in core/expressions.py.

#define INLINE __device__ __forceinline__
typedef long long Int64;

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };
struct Bool { unsigned char byte; };

// From a stored element to the type that it is computed in, and back.
INLINE float widen(Half x) { return half_to_float(x.bits); }
INLINE float widen(BFloat x) { return __uint_as_float((unsigned)x.bits << 16); }
INLINE float widen(float x) { return x; }
INLINE double widen(double x) { return x; }
INLINE bool widen(Bool x) { return x.byte != 0; }
template <typename T> INLINE Int64 widen(T x) { return x; }

template <typename T> struct Narrow { template <typename W> static INLINE T of(W x) { return (T)x; } };
template <> struct Narrow<Half> { static INLINE Half of(float x) { return {float_to_half(x)}; } };
template <> struct Narrow<Bool> { template <typename W> static INLINE Bool of(W x) { return {x != 0}; } };
template <> struct Narrow<BFloat> {
    static INLINE BFloat of(float x) {
        const unsigned bits = __float_as_uint(x);
        return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    }
};

// Integers wrap, which signed arithmetic does not promise.
template <typename T> INLINE T op_add(T a, T b) { return a + b; }
template <typename T> INLINE T op_subtract(T a, T b) { return a - b; }
template <typename T> INLINE T op_multiply(T a, T b) { return a * b; }
template <typename T> INLINE T op_negate(T x) { return -x; }
INLINE Int64 op_add(Int64 a, Int64 b) { return (unsigned long long)a + b; }
INLINE Int64 op_subtract(Int64 a, Int64 b) { return (unsigned long long)a - b; }
INLINE Int64 op_multiply(Int64 a, Int64 b) { return (unsigned long long)a * b; }
INLINE Int64 op_negate(Int64 x) { return 0ull - x; }
INLINE Int64 op_abs(Int64 x) { return x < 0 ? op_negate(x) : x; }
INLINE Int64 op_divide(Int64 a, Int64 b) { return b == 0 ? 0 : b == -1 ? op_negate(a) : a / b; }
INLINE Int64 op_fmod(Int64 a, Int64 b) { return b == 0 || b == -1 ? 0 : a % b; }
template <typename T> INLINE T op_divide(T a, T b) { return a / b; }

// Unlike fmin and fmax, these propagate a NaN.
template <typename T> INLINE T op_minimum(T a, T b) { return a < b || a != a ? a : b; }
template <typename T> INLINE T op_maximum(T a, T b) { return a > b || a != a ? a : b; }

template <typename T> INLINE bool op_equal(T a, T b) { return a == b; }
template <typename T> INLINE bool op_less(T a, T b) { return a < b; }
template <typename T> INLINE bool op_less_equal(T a, T b) { return a <= b; }
INLINE bool op_and(bool a, bool b) { return a && b; }
INLINE bool op_or(bool a, bool b) { return a || b; }
INLINE bool op_not(bool x) { return !x; }
template <typename T> INLINE T op_where(bool condition, T chosen, T otherwise) { return condition ? chosen : otherwise; }

#define FROM_LIBRARY(name, library) template <typename... T> INLINE auto op_##name(T... x) { return library(x...); }
FROM_LIBRARY(multiply_add, fma)
FROM_LIBRARY(fmod, fmod)
FROM_LIBRARY(power, pow)
FROM_LIBRARY(abs, fabs)
FROM_LIBRARY(floor, floor)
FROM_LIBRARY(ceil, ceil)
FROM_LIBRARY(round, rint)
FROM_LIBRARY(sqrt, sqrt)
FROM_LIBRARY(exp, exp)
FROM_LIBRARY(expm1, expm1)
FROM_LIBRARY(log, log)
FROM_LIBRARY(log1p, log1p)
FROM_LIBRARY(sin, sin)
FROM_LIBRARY(cos, cos)
FROM_LIBRARY(tanh, tanh)
FROM_LIBRARY(erf, erf)

// The exact exponential and quotient would make SiLU slower than the memory. These err by about 1e-6.
INLINE float op_sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
INLINE double op_sigmoid(double x) { return 1 / (1 + exp(-x)); }
