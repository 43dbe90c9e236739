// What the templates share. template.py first defines the types STORED, WORKING and INDEX, and the problem's constants.
// The `source` is x, or dy for dgrad; the `result` is y, or dx. For wgrad they are x and dy.

#define UNROLLED _Pragma("unroll")
#define CONSTANT __host__ __device__ constexpr

// A pointer is null where the problem has no such operand. A kernel `arrange_filter` writes its filter to `result`.
struct Arguments { STORED *source, *filter, *bias, *residual, *result; WORKING* partial; };

CONSTANT int floor_divide(int a, int b) { return a / b - (a % b < 0); }
CONSTANT int ceil_divide(int a, int b) { return -floor_divide(-a, b); }
CONSTANT int smaller(int a, int b) { return a < b ? a : b; }
CONSTANT int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

// A spatial axis. At tap t, result r meets the source at (r * DOWN + t * DILATION - BEFORE) / UP, if that is whole.
// A thread computes a tile of results, from a window of the source that starts at its number * STEP + FIRST.
template <int SOURCE_, int RESULT_, int TAPS_, int DOWN, int UP, int DILATION_, int BEFORE, int TILE_> struct Axis {
    static constexpr int SOURCE = SOURCE_, RESULT = RESULT_, TAPS = TAPS_, DILATION = DILATION_, TILE = TILE_;
    static constexpr int TILES = ceil_divide(RESULT, TILE), STEP = TILE * DOWN / UP, FIRST = ceil_divide(-BEFORE, UP);
    template <int COUNT>
    static constexpr int WINDOW_OF = floor_divide((TILE - 1) * DOWN + (COUNT - 1) * DILATION - BEFORE, UP) - FIRST + 1;
    static constexpr int WINDOW = WINDOW_OF<TAPS>;

    // The tap at which a result of the tile meets a position of the window, or -1.
    static INLINE int tap(int position, int result) {
        const int reach = (position + FIRST) * UP + BEFORE - result * DOWN;
        return reach >= 0 && reach % DILATION == 0 && reach / DILATION < TAPS ? reach / DILATION : -1;
    }
    // The position in the window that a result of the tile meets at a tap, or -1.
    static INLINE int position(int result, int tap) {
        const int reach = result * DOWN + tap * DILATION - BEFORE;
        return reach % UP ? -1 : reach / UP - FIRST;
    }
    static INLINE bool is_used(int position) {
        bool has_tap = false;
        UNROLLED for (int result = 0; result < TILE; ++result) has_tap |= tap(position, result) >= 0;
        return has_tap;
    }
    static INLINE bool has_source(int at) { return (unsigned)at < (unsigned)SOURCE; }
    static INLINE bool has_result(int at) { return RESULT % TILE == 0 || at < RESULT; }
};

template <INDEX SAMPLE, INDEX CHANNEL_, INDEX Z, INDEX Y, INDEX X_> struct Strides {
    static constexpr INDEX CHANNEL = CHANNEL_, X = X_;
    static INLINE INDEX of(int sample, int channel, int z, int y, int x) {
        return sample * SAMPLE + channel * CHANNEL + z * Z + y * Y + x * X;
    }
};

// Taps are numbered across the axes, and backwards for dgrad.
INLINE int filter_offset(int group, int result, int source, int tap) {
    return FILTER_START + group * FILTER_GROUP + result * FILTER_RESULT + source * FILTER_SOURCE + tap * FILTER_TAP;
}

template <typename T, int WIDTH> struct alignas(sizeof(T) * WIDTH) Pack { T element[WIDTH]; };

// 16-bit elements stay in pairs until they are used, or the compiler would spend an instruction on unpacking each.
struct HalfPair { unsigned bits; };
struct BFloatPair { unsigned bits; };
template <typename T, int WIDTH, bool = WIDTH % 2 == 0> struct Words { typedef Pack<T, WIDTH> Type; };
template <int WIDTH> struct Words<Half, WIDTH, true> { typedef Pack<HalfPair, WIDTH / 2> Type; };
template <int WIDTH> struct Words<BFloat, WIDTH, true> { typedef Pack<BFloatPair, WIDTH / 2> Type; };

template <typename T> INLINE WORKING element_of(const T* words, int i) { return widen(words[i]); }
INLINE float element_of(const HalfPair* words, int i) { return half_of_pair_to_float(words[i / 2].bits, i % 2); }
INLINE float element_of(const BFloatPair* words, int i) {
    return __uint_as_float(i % 2 ? words[i / 2].bits & 0xffff0000 : words[i / 2].bits << 16);
}

// Elements that lie STRIDE apart. If that is 1, the first one's offset is a multiple of ALIGNMENT.
// `is_inside(i)` is asked once for each pack, so it must change only at such multiples.
template <int COUNT, INDEX STRIDE, int ALIGNMENT> struct Run {
    static constexpr int WIDTH = STRIDE == 1 ? common_divisor(common_divisor(COUNT, ALIGNMENT), 16 / sizeof(STORED)) : 1;
    typedef typename Words<STORED, WIDTH>::Type Loaded;
    Loaded packs[COUNT / WIDTH];

    INLINE WORKING operator[](int i) const { return element_of(packs[i / WIDTH].element, i % WIDTH); }

    template <typename Test> INLINE void load(const STORED* first, Test is_inside) {
        UNROLLED for (int i = 0; i < COUNT; i += WIDTH) {
            packs[i / WIDTH] = {};
            if (is_inside(i)) packs[i / WIDTH] = *(const Loaded*)(first + i * STRIDE);
        }
    }
    template <typename Test> static INLINE void store(STORED* first, const WORKING* values, Test is_inside) {
        UNROLLED for (int i = 0; i < COUNT; i += WIDTH) {
            Pack<STORED, WIDTH> pack;
            UNROLLED for (int k = 0; k < WIDTH; ++k) pack.element[k] = Narrow<STORED>::of(values[i + k]);
            if (is_inside(i)) *(Pack<STORED, WIDTH>*)(first + i * STRIDE) = pack;
        }
    }
};

struct Whole {
    bool is_inside;
    INLINE bool operator()(int) const { return is_inside; }
};

// Calls `body` with 0 to COUNT - 1. `#pragma unroll` would give up on a long body, in which the taps then stay unknown.
#define INLINED __attribute__((always_inline))
template <int COUNT, bool UNROLLS, typename Body> INLINE void repeat(Body body) {
    if constexpr (!UNROLLS) {
#pragma unroll 1
        for (int i = 0; i < COUNT; ++i) body(i);
    } else if constexpr (COUNT > 0) {
        repeat<COUNT - 1, true>(body);
        body(COUNT - 1);
    }
}

// Divides `rest` by COUNT, and returns the remainder.
template <int COUNT, typename T> INLINE int take(T& rest) {
    const int remainder = rest % COUNT;
    rest /= COUNT;
    return remainder;
}

INLINE WORKING with_epilogue(WORKING sum, WORKING bias, WORKING residual) {
    WORKING x = HAS_BIAS ? sum + bias : sum;
    if (HAS_RESIDUAL) x += residual;
    return ACTIVATION;
}
