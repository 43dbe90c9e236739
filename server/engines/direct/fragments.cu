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
template <typename T, bool IS_LONG> struct SumsOf {
    float sums[4];
    INLINE void add(const Fragment& a, const unsigned* b) { multiply_matrices(sums, a.words, b, T{}); }
    INLINE void carry() {}
    INLINE float operator[](int i) const { return sums[i]; }
};

template <int COUNT> struct Tf32Parts {
    unsigned leading[COUNT], trailing[COUNT];
    INLINE explicit Tf32Parts(const unsigned* words) {
        UNROLLED for (int i = 0; i < COUNT; ++i) {
            // The addition quiets a NaN, which could otherwise be cut to an infinity.
            leading[i] = __float_as_uint(__uint_as_float(words[i]) + 0.0f) & 0xffffe000;
            trailing[i] = __float_as_uint(__uint_as_float(words[i]) - __uint_as_float(leading[i]));
        }
    }
};

// A float32 product is three TF32 products, of its operands' leading and trailing bits. A tensor core truncates as it
// adds, so the two small ones go to `others`. An infinity makes that a NaN, and then it is left out.
// That would not do if the sum IS_LONG: then `carry` moves all to `others`, by an addition that rounds.
template <bool IS_LONG> struct SumsOf<float, IS_LONG> {
    float sums[4], others[4];
    INLINE void add(const Fragment& first, const unsigned* second) {
        const Tf32Parts<4> a(first.words);
        const Tf32Parts<2> b(second);
        multiply_matrices(IS_LONG ? sums : others, a.trailing, b.leading, 0.0f);
        multiply_matrices(sums, a.leading, b.leading, 0.0f);
        multiply_matrices(IS_LONG ? sums : others, a.leading, b.trailing, 0.0f);
    }
    INLINE void carry() { UNROLLED for (int i = 0; i < 4; ++i) others[i] += sums[i], sums[i] = 0; }
    INLINE float operator[](int i) const { return isfinite(sums[i]) ? sums[i] + others[i] : sums[i]; }
};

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
    INLINE bool has_sample(int own) const { return BATCH % BOX_SAMPLES == 0 || sample + own < BATCH; }
};

// A tile's place in its box. A number past the last tile repeats that one.
struct Tile {
    int sample, y, x;
    INLINE explicit Tile(unsigned number) {
        unsigned rest = number < Box::TILES ? number : Box::TILES - 1;
        x = take<BOX_X>(rest), y = take<BOX_Y>(rest), sample = rest;
    }
};

// Spreads a block's threads over PLANES x ROWS x LINE items. A thread's items are constant steps apart, since working
// out each one's place would take longer than all the products.
template <int PLANES, int ROWS, int LINE> struct Spread {
    static constexpr int ALONG = smaller(LINE, BLOCK), DOWN = smaller(ROWS, BLOCK / ALONG), ACROSS = smaller(PLANES, BLOCK / ALONG / DOWN);
    static constexpr int PLANE_TURNS = ceil_divide(PLANES, ACROSS), ROW_TURNS = ceil_divide(ROWS, DOWN), LINE_TURNS = ceil_divide(LINE, ALONG);
    static constexpr int TURNS = PLANE_TURNS * ROW_TURNS * LINE_TURNS;

    // Calls `body` with the turn, the plane, the row and the place in the line.
    template <typename Body> static INLINE void each(Body body) {
        unsigned rest = threadIdx.x;
        const int at = take<ALONG>(rest), row = take<DOWN>(rest), plane = take<ACROSS>(rest);
        if (ALONG * DOWN * ACROSS < BLOCK && rest) return;
        UNROLLED for (int i = 0; i < LINE_TURNS; ++i) UNROLLED for (int j = 0; j < PLANE_TURNS; ++j) UNROLLED for (int k = 0; k < ROW_TURNS; ++k)
            if (at + i * ALONG < LINE && plane + j * ACROSS < PLANES && row + k * DOWN < ROWS)
                body((i * PLANE_TURNS + j) * ROW_TURNS + k, plane + j * ACROSS, row + k * DOWN, at + i * ALONG);
    }
};

// What a box needs of one plane, for CHANNELS channels in whole chunks. A pixel takes PITCH bytes, and the pixels of a
// row are sorted by their place within a step, so that neighbouring tiles read different banks.
template <typename Y, typename X, typename Layout, int CHANNELS, int PITCH> struct Plane {
    static constexpr int ROWS = (BOX_Y - 1) * Y::STEP + Y::WINDOW, COLUMNS = (BOX_X - 1) * X::STEP + X::WINDOW;
    static constexpr int STEPS = ceil_divide(COLUMNS, X::STEP), ROW_BYTES = X::STEP * STEPS * PITCH, BYTES = BOX_SAMPLES * ROWS * ROW_BYTES;

    static INLINE int of(Tile tile) { return (tile.sample * ROWS + tile.y * Y::STEP) * ROW_BYTES + tile.x * PITCH; }
    static INLINE int of(int y, unsigned x, int channel) {
        return y * ROW_BYTES + (x % X::STEP * STEPS + x / X::STEP) * PITCH + channel * sizeof(STORED);
    }
    // The plane has `channels` channels from `first` on.
    static INLINE void fetch(int to, const STORED* tensor, Box box, int first, int channels, int z, bool has_plane) {
        const int y0 = box.y * Y::STEP + Y::FIRST, x0 = box.x * X::STEP + X::FIRST;
        Spread<BOX_SAMPLES, ROWS, COLUMNS * CHANNELS / CHUNK>::each([&](int, int sample, int y, unsigned x) INLINED {
            const int channel = take<CHANNELS / CHUNK>(x) * CHUNK;
            const bool has_column = has_plane & X::has_source(x0 + x) & (channel < channels);
            const STORED* const column = tensor + Layout::of(box.sample, first + channel, z, y0, x0 + x);
            start_copy(to + of(sample * ROWS + y, x, channel), column + Layout::of(sample, 0, 0, y, 0), has_column & box.has_sample(sample) & Y::has_source(y0 + y));
        });
    }
};

// All that a box needs of a source whose channels are not whole chunks. It passes through registers, element by element.
struct Volume {
    static constexpr int ROWS = (BOX_Y - 1) * Y::STEP + Y::WINDOW, COLUMNS = (BOX_X - 1) * X::STEP + X::WINDOW;
    static constexpr int CHANNELS = IS_GATHERED ? GROUP_SOURCES : 1, TERMS = Z::TAPS * Y::TAPS * X::TAPS * CHANNELS;
    static constexpr int PITCH = CHANNELS * sizeof(STORED), ROW_BYTES = COLUMNS * PITCH, PLANE_BYTES = ROWS * ROW_BYTES;
    static constexpr int BYTES = ceil_divide(BOX_SAMPLES * Z::WINDOW * PLANE_BYTES, 16) * 16;
    typedef Spread<IS_GATHERED ? BOX_SAMPLES * Z::WINDOW : 1, IS_GATHERED ? ROWS : 1, IS_GATHERED ? COLUMNS * CHANNELS : 1> Elements;
    STORED fetched[Elements::TURNS];

    static INLINE int of(Tile tile) {
        return tile.sample * Z::WINDOW * PLANE_BYTES + tile.y * Y::STEP * ROW_BYTES + tile.x * X::STEP * PITCH;
    }
    static INLINE int of_term(unsigned rest) {
        const int channel = take<CHANNELS>(rest), x = take<X::TAPS>(rest), y = take<Y::TAPS>(rest), z = rest;
        return z * Z::DILATION * PLANE_BYTES + y * Y::DILATION * ROW_BYTES + x * X::DILATION * PITCH + channel * sizeof(STORED);
    }
    INLINE void fetch(const STORED* tensor, Box box, int group) {
        const int z0 = box.z * Z::STEP + Z::FIRST, y0 = box.y * Y::STEP + Y::FIRST, x0 = box.x * X::STEP + X::FIRST;
        Elements::each([&](int turn, unsigned sample, int y, unsigned x) INLINED {
            const int channel = take<CHANNELS>(x), z = take<Z::WINDOW>(sample);
            const STORED* const column = tensor + Source::of(box.sample, group * GROUP_SOURCES + channel, z0, y0, x0 + x);
            fetched[turn] = {};
            if (X::has_source(x0 + x) & box.has_sample(sample) & Z::has_source(z0 + z) & Y::has_source(y0 + y))
                fetched[turn] = column[Source::of(sample, 0, z, y, 0)];
        });
    }
    INLINE void store(int to) const {
        Elements::each([&](int turn, int plane, int y, int at) INLINED {
            shared_at<STORED>(to + plane * PLANE_BYTES + y * ROW_BYTES + at * (int)sizeof(STORED)) = fetched[turn];
        });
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
