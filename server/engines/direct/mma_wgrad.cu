// wgrad on tensor cores, channels-last. A block sums one part of the filter over every SPLITS-th box: BLOCK_FILTERS
// filters, and SLAB channels at one tap along z. Its terms are those channels at each tap along x. A warp has
// FILTER_FRAGMENTS x 16 filters and TERM_FRAGMENTS x 16 terms, at every tap along y, and SHARERS warps share a box's tiles.
// If the source IS_GATHERED, the terms are all the channels at all the taps.

constexpr int BLOCK_FILTERS = FILTER_WARPS * FILTER_FRAGMENTS * 16, FILTER_PARTS = ceil_divide(GROUP_RESULTS, BLOCK_FILTERS);
constexpr int SLABS = IS_GATHERED ? 1 : ceil_divide(GROUP_SOURCES, SLAB), TERMS = IS_GATHERED ? Volume::TERMS : X::TAPS * SLAB;
constexpr int TAPS_Z = IS_GATHERED ? 1 : Z::TAPS, TAPS_Y = IS_GATHERED ? 1 : Y::TAPS, PARTS = FILTER_PARTS * SLABS * TAPS_Z * GROUPS;
constexpr int SUMS = TAPS_Y * FILTER_FRAGMENTS * TERM_FRAGMENTS * 8, SHARER_THREADS = BLOCK / SHARERS;
constexpr int WEIGHTS = PARTS * SUMS * SHARER_THREADS;

typedef Plane<Axis<Y::RESULT, Y::RESULT, 1, 1, 1, 1, 0, Y::TILE>, Axis<X::RESULT, X::RESULT, 1, 1, 1, 1, 0, 1>, Result, BLOCK_FILTERS, RESULT_PITCH> ResultPlane;
typedef Plane<Y, X, Source, SLAB, SOURCE_PITCH> SourcePlane;
constexpr int STAGE_BYTES = ResultPlane::BYTES + (IS_GATHERED ? 0 : SourcePlane::BYTES), VOLUME = STAGES * STAGE_BYTES;
static_assert(VOLUME + IS_GATHERED * Volume::BYTES <= SHARED_BYTES && (SHARERS > 1) * SUMS * SHARER_THREADS * 4 <= SHARED_BYTES);

// What a thread sums.
struct Part {
    int first_filter, first_channel, tap_z, group, warp_filter, warp_term;
    INLINE Part(unsigned rest, unsigned thread) {
        first_filter = take<FILTER_PARTS>(rest) * BLOCK_FILTERS, first_channel = take<SLABS>(rest) * SLAB;
        tap_z = take<TAPS_Z>(rest), group = rest;
        warp_filter = thread / 32 % FILTER_WARPS * FILTER_FRAGMENTS * 16, warp_term = thread / 32 / FILTER_WARPS * TERM_FRAGMENTS * 16;
    }
};

// A fragment whose rows are channels, and whose depth is pixels.
template <bool IS_IN_CHUNKS, typename Row, typename Depth> INLINE Fragment load_transposed(Row row, Depth depth) {
    if constexpr (IS_IN_CHUNKS && PER_WORD == 2) {
        Fragment loaded;
        load_transposed_matrices(loaded.words, row(lane_number() & 8) + depth(lane_number() % 8 + lane_number() / 16 * 8));
        return loaded;
    } else {
        return gather(row, depth);
    }
}

typedef SumsOf<STORED, true> TapSums[FILTER_FRAGMENTS][TERM_FRAGMENTS][2];

INLINE SumsOf<STORED, true>& octet_of(TapSums* sums, int i) {
    return sums[i / 2 / TERM_FRAGMENTS / FILTER_FRAGMENTS][i / 2 / TERM_FRAGMENTS % FILTER_FRAGMENTS][i / 2 % TERM_FRAGMENTS][i % 2];
}

INLINE int offset_of_term(unsigned number) {
    const unsigned term = number < TERMS ? number : 0;
    return IS_GATHERED ? Volume::of_term(term) : SourcePlane::of(0, X::position(0, term / SLAB), term % SLAB);
}

// Adds DEPTH tiles. A row of the source is loaded once for all the taps along y that meet it.
INLINE void add_tiles(TapSums* sums, const Part& part, int results, int source, int first_tile) {
    Fragment dy[Y::TILE][FILTER_FRAGMENTS];
    repeat<IS_GATHERED ? Y::TILE : Y::WINDOW, true>([&](int y) INLINED {
        const auto tap_of = [&](int ry) { return IS_GATHERED ? (ry == y) - 1 : Y::tap(y, ry); };
        if (!IS_GATHERED && !Y::is_used(y)) return;
        const int row = source + (IS_GATHERED ? Y::position(y, 0) * Volume::ROW_BYTES : y * SourcePlane::ROW_BYTES);
        Fragment x[TERM_FRAGMENTS];
        UNROLLED for (int t = 0; t < TERM_FRAGMENTS; ++t) x[t] = load_transposed<!IS_GATHERED>(
            [&](int term) { return row + offset_of_term(part.warp_term + 16 * t + term); },
            [&](int at) { return IS_GATHERED ? Volume::of(Tile(first_tile + at)) : SourcePlane::of(Tile(first_tile + at)); });
        UNROLLED for (int ry = 0; ry < Y::TILE; ++ry) UNROLLED for (int f = 0; f < FILTER_FRAGMENTS; ++f) {
            if (tap_of(ry) == 0) dy[ry][f] = load_transposed<true>(
                [&](int filter) { return results + ResultPlane::of(ry, 0, part.warp_filter + 16 * f + filter); },
                [&](int at) { return ResultPlane::of(Tile(first_tile + at)); });
            UNROLLED for (int t = 0; t < TERM_FRAGMENTS; ++t) UNROLLED for (int half = 0; half < 2; ++half) {
                const unsigned columns[] = {x[t].words[half], x[t].words[half + 2]};
                if (tap_of(ry) >= 0) sums[tap_of(ry)][f][t][half].add(dy[ry][f], columns);
            }
        }
    });
    UNROLLED for (int i = 0; i < SUMS / 4; ++i) octet_of(sums, i).carry();
}

extern "C" __global__ void __launch_bounds__(BLOCK, BLOCKS_PER_PROCESSOR) sum_parts(const Arguments a) {
    static_assert(Box::TILES % DEPTH == 0);
    const int split = blockIdx.x / PARTS, thread = threadIdx.x % SHARER_THREADS, sharer = threadIdx.x / SHARER_THREADS;
    const int rounds = (Box::COUNT - split + SPLITS - 1) / SPLITS;
    const Part part(blockIdx.x % PARTS, thread);
    const auto box_of = [&](int round) { return Box((UNSIGNED)round * SPLITS + split); };
    TapSums sums[TAPS_Y] = {};
    Volume volume;
    wait_for_earlier_kernels();

    const auto fetch = [&](int round, int stage) INLINED {
        const Box box = box_of(round);
        const int z = box.z * Z::STEP + Z::FIRST + part.tap_z * Z::DILATION, to = stage * STAGE_BYTES;
        ResultPlane::fetch(to, a.result, box, part.group * GROUP_RESULTS + part.first_filter, GROUP_RESULTS - part.first_filter, box.z, true);
        if constexpr (!IS_GATHERED) SourcePlane::fetch(
            to + ResultPlane::BYTES, a.source, box, part.group * GROUP_SOURCES + part.first_channel, GROUP_SOURCES - part.first_channel, z, Z::has_source(z));
    };
    if constexpr (IS_GATHERED) volume.fetch(a.source, box_of(0), part.group);
    in_stages(rounds, fetch, [&](int round, int stage) INLINED {
        if constexpr (IS_GATHERED) {
            __syncthreads();
            volume.store(VOLUME);
            if (round + 1 < rounds) volume.fetch(a.source, box_of(round + 1), part.group);
        }
        __syncthreads();
#pragma unroll 1
        for (int turn = 0; turn < Box::TILES / DEPTH / SHARERS; ++turn)
            add_tiles(sums, part, stage * STAGE_BYTES, IS_GATHERED ? VOLUME : stage * STAGE_BYTES + ResultPlane::BYTES, (turn * SHARERS + sharer) * DEPTH);
    });

    // The sharers add up their sums in turn.
    float* const partial = a.partial + (INDEX)blockIdx.x * SUMS * SHARER_THREADS + thread;
#pragma unroll 1
    for (int turn = 0; turn < SHARERS; ++turn) {
        if (SHARERS > 1) __syncthreads();
        if (turn != sharer) continue;
        UNROLLED for (int i = 0; i < SUMS; ++i) {
            const int at = (i * SHARER_THREADS + thread) * 4;
            float total = octet_of(sums, i / 4)[i % 4];
            if (turn) total += shared_at<float>(at);
            if (turn + 1 < SHARERS) shared_at<float>(at) = total;
            else partial[i * SHARER_THREADS] = total;
        }
    }
}

extern "C" __global__ void __launch_bounds__(ADDING_BLOCK) add_splits(const Arguments a) {
    add_up_splits<WEIGHTS>(a.partial, [&](unsigned rest, float total) {
        const int thread = take<SHARER_THREADS>(rest), odd = take<2>(rest), lower = take<2>(rest), half = take<2>(rest);
        const int t = take<TERM_FRAGMENTS>(rest), f = take<FILTER_FRAGMENTS>(rest), tap_y = take<TAPS_Y>(rest);
        const Part part(rest, thread);
        const int filter = part.first_filter + part.warp_filter + 16 * f + 8 * lower + thread % 32 / 4;
        unsigned term = part.warp_term + 16 * t + 8 * half + thread % 4 * 2 + odd;
        if (filter >= GROUP_RESULTS || term >= TERMS) return;
        const int channel = part.first_channel + take<IS_GATHERED ? GROUP_SOURCES : SLAB>(term), x = take<X::TAPS>(term);
        const int y = tap_y + take<Y::TAPS>(term), z = part.tap_z + term;
        if (channel < GROUP_SOURCES) a.filter[Weights::of(part.group * GROUP_RESULTS + filter, channel, z, y, x)] = Narrow<STORED>::of(total);
    });
}
