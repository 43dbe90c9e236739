// What the templates for tensor cores share: a block's part of an operand in shared memory, and a warp's fragments of it.

// A chunk is 16 bytes, and one matrix product sums DEPTH terms.
constexpr int CHUNK = 16 / sizeof(STORED), PER_WORD = CHUNK / 4, DEPTH = 2 * CHUNK;

// 16 rows of DEPTH elements. Word i of a lane is in row lane / 4 + i % 2 * 8, from `depth_of(i / 2)` on.
struct Fragment { unsigned words[4]; };

INLINE int lane_number() { return threadIdx.x % 32; }
INLINE int depth_of(int half) { return (lane_number() % 4 + 4 * half) * PER_WORD; }

// Loads elements one by one, from the sum of two offsets. Those from the depth `end` on are zeros.
template <typename Row, typename Depth> INLINE Fragment gather(Row row, Depth depth, int end = DEPTH) {
    Fragment gathered = {};
    UNROLLED for (int i = 0; i < 4; ++i) UNROLLED for (int k = 0; k < PER_WORD; ++k) {
        if (depth_of(i / 2) + k >= end) continue;
        const int at = row(lane_number() / 4 + i % 2 * 8) + depth(depth_of(i / 2) + k);
        gathered.words[i] |= PER_WORD == 1 ? shared_at<unsigned>(at) : (unsigned)shared_at<unsigned short>(at) << 16 * k;
    }
    return gathered;
}

// 16x8 sums. A lane's sum i is in row lane / 4 + i / 2 * 8 and column lane % 4 * 2 + i % 2.
// `b` has the 8 columns as the words 0 and 2 of a fragment have its first 8 rows.
template <typename T> struct SumsOf {
    float sums[4];
    INLINE void add(const Fragment& a, const unsigned* b) { multiply_matrices(sums, a.words, b, T{}); }
    INLINE float operator[](int i) const { return sums[i]; }
};

// A float32 product is three TF32 products, of its operands' leading and trailing bits. A tensor core truncates as it
// adds, so the two small ones have their own sum. An infinity makes that a NaN, and then it is left out.
template <> struct SumsOf<float> {
    float large[4], small[4];

    template <int COUNT> struct Parts {
        unsigned leading[COUNT], trailing[COUNT];
        INLINE explicit Parts(const unsigned* words) {
            UNROLLED for (int i = 0; i < COUNT; ++i) {
                // The addition quiets a NaN, which could otherwise be cut to an infinity.
                leading[i] = __float_as_uint(__uint_as_float(words[i]) + 0.0f) & 0xffffe000;
                trailing[i] = __float_as_uint(__uint_as_float(words[i]) - __uint_as_float(leading[i]));
            }
        }
    };
    INLINE void add(const Fragment& first, const unsigned* second) {
        const Parts<4> a(first.words);
        const Parts<2> b(second);
        multiply_matrices(small, a.trailing, b.leading, 0.0f);
        multiply_matrices(large, a.leading, b.leading, 0.0f);
        multiply_matrices(small, a.leading, b.trailing, 0.0f);
    }
    INLINE float operator[](int i) const { return isfinite(large[i]) ? large[i] + small[i] : large[i]; }
};
typedef SumsOf<STORED> Sums;

// A block takes a box of BOX_SAMPLES x BOX_Y x BOX_X tiles at a time. This is where one starts, counted in tiles.
struct Box {
    static constexpr int TILES = BOX_SAMPLES * BOX_Y * BOX_X;
    static constexpr int ALONG_X = ceil_divide(X::TILES, BOX_X), ALONG_Y = ceil_divide(Y::TILES, BOX_Y);
    static constexpr UNSIGNED COUNT = (UNSIGNED)ALONG_X * ALONG_Y * Z::TILES * ceil_divide(BATCH, BOX_SAMPLES);
    int sample, z, y, x;
    INLINE explicit Box(UNSIGNED rest) {
        x = take<ALONG_X>(rest) * BOX_X, y = take<ALONG_Y>(rest) * BOX_Y, z = take<Z::TILES>(rest);
        sample = rest * BOX_SAMPLES;
    }
};

// A tile's place in its box. A number past the last tile repeats that one.
struct Tile {
    int sample, y, x;
    INLINE explicit Tile(unsigned number) {
        unsigned rest = number < Box::TILES ? number : Box::TILES - 1;
        x = take<BOX_X>(rest), y = take<BOX_Y>(rest), sample = rest;
    }
};

// What a box needs of one plane, for CHANNELS channels in whole chunks. A pixel takes PITCH bytes, and the pixels of a
// row are sorted by their place within a step, so that neighbouring tiles read different banks.
template <typename Y, typename X, typename Layout, int CHANNELS, int PITCH> struct Plane {
    static constexpr int ROWS = (BOX_Y - 1) * Y::STEP + Y::WINDOW, COLUMNS = (BOX_X - 1) * X::STEP + X::WINDOW;
    static constexpr int STEPS = ceil_divide(COLUMNS, X::STEP), ROW_BYTES = X::STEP * STEPS * PITCH;
    static constexpr int BYTES = BOX_SAMPLES * ROWS * ROW_BYTES, CHUNKS = BOX_SAMPLES * ROWS * COLUMNS * (CHANNELS / CHUNK);

    static INLINE int of(Tile tile) { return (tile.sample * ROWS + tile.y * Y::STEP) * ROW_BYTES + tile.x * PITCH; }
    static INLINE int of(int y, unsigned x, int channel) {
        return y * ROW_BYTES + (x % X::STEP * STEPS + x / X::STEP) * PITCH + channel * sizeof(STORED);
    }
    // The plane has `channels` channels from `first` on.
    static INLINE void fetch(int to, const STORED* tensor, Box box, int first, int channels, int z, bool has_plane) {
        const int y0 = box.y * Y::STEP + Y::FIRST, x0 = box.x * X::STEP + X::FIRST;
        const STORED* const corner = tensor + Layout::of(box.sample, first, z, y0, x0);
#pragma unroll 4
        for (unsigned number = threadIdx.x; number < CHUNKS; number += BLOCK) {
            unsigned rest = number;
            const int channel = take<CHANNELS / CHUNK>(rest) * CHUNK, x = take<COLUMNS>(rest), y = take<ROWS>(rest), sample = rest;
            const bool has_pixel = has_plane && box.sample + sample < BATCH && Y::has_source(y0 + y) && X::has_source(x0 + x);
            start_copy(to + of(sample * ROWS + y, x, channel), corner + Layout::of(sample, channel, 0, y, x), has_pixel && channel < channels);
        }
    }
};

// All that a box needs of a source whose channels are not whole chunks. It passes through registers, element by element.
struct Volume {
    static constexpr int ROWS = (BOX_Y - 1) * Y::STEP + Y::WINDOW, COLUMNS = (BOX_X - 1) * X::STEP + X::WINDOW;
    static constexpr int PITCH = (IS_GATHERED ? GROUP_SOURCES : 1) * sizeof(STORED), ROW_BYTES = COLUMNS * PITCH, PLANE_BYTES = ROWS * ROW_BYTES;
    static constexpr int ELEMENTS = BOX_SAMPLES * Z::WINDOW * PLANE_BYTES / sizeof(STORED), LOADS = ceil_divide(ELEMENTS, BLOCK);
    static constexpr int BYTES = ceil_divide(ELEMENTS, CHUNK) * 16, TERMS = Z::TAPS * Y::TAPS * X::TAPS * GROUP_SOURCES;
    STORED fetched[IS_GATHERED ? LOADS : 1];

    static INLINE int of(Tile tile) {
        return tile.sample * Z::WINDOW * PLANE_BYTES + tile.y * Y::STEP * ROW_BYTES + tile.x * X::STEP * PITCH;
    }
    static INLINE int of_term(unsigned rest) {
        const int channel = take<GROUP_SOURCES>(rest), x = take<X::TAPS>(rest), y = take<Y::TAPS>(rest), z = rest;
        return z * Z::DILATION * PLANE_BYTES + y * Y::DILATION * ROW_BYTES + x * X::DILATION * PITCH + channel * sizeof(STORED);
    }
    INLINE void fetch(const STORED* tensor, Box box, int group) {
        const int z0 = box.z * Z::STEP + Z::FIRST, y0 = box.y * Y::STEP + Y::FIRST, x0 = box.x * X::STEP + X::FIRST;
        const STORED* const corner = tensor + Source::of(box.sample, group * GROUP_SOURCES, z0, y0, x0);
        UNROLLED for (int i = 0; i < LOADS; ++i) {
            unsigned rest = i * BLOCK + threadIdx.x;
            const int channel = take<GROUP_SOURCES>(rest), x = take<COLUMNS>(rest), y = take<ROWS>(rest), z = take<Z::WINDOW>(rest);
            const bool has_sample = rest < BOX_SAMPLES && box.sample + rest < BATCH;
            fetched[i] = {};
            if (has_sample && Z::has_source(z0 + z) && Y::has_source(y0 + y) && X::has_source(x0 + x))
                fetched[i] = corner[Source::of(rest, channel, z, y, x)];
        }
    }
    INLINE void store(int to) const {
        UNROLLED for (int i = 0; i < LOADS; ++i)
            if (i * BLOCK + threadIdx.x < ELEMENTS) shared_at<STORED>(to + (i * BLOCK + threadIdx.x) * sizeof(STORED)) = fetched[i];
    }
};

// Fetches up to STAGES rounds ahead of the one that it uses. Both functions take a round's number, and its stage.
template <typename Fetch, typename Use> INLINE void in_stages(int rounds, Fetch fetch, Use use) {
#pragma unroll 1
    for (int round = -STAGES; round < rounds; ++round) {
        const int stage = (unsigned)(round + STAGES) % STAGES;
        if (round >= 0) {
            finish_copies<STAGES - 1>();
            use(round, stage);
            if (round + STAGES < rounds) __syncthreads();
        }
        if (round + STAGES < rounds) fetch(round + STAGES, stage);
        end_group_of_copies();
    }
}
