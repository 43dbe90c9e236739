// Forward and dgrad on tensor cores, channels-last. A warp computes 16 tiles of a box, for 8 * OCTETS results of a pixel.
// Each round brings one plane of the source and its part of the filter to shared memory, SLAB channels deep.
// If the source IS_GATHERED, one round brings all of both, and the terms of a sum are numbered across the taps.

// With few channels, MERGED neighbours along the axis `Unmerged` count as one pixel, and the filter gains zeros.
constexpr int WIDTH = MERGED * GROUP_RESULTS, BLOCK_OCTETS = RESULT_WARPS * OCTETS, PARTS = ceil_divide(WIDTH, 8 * BLOCK_OCTETS);
// The results of this many octets are interleaved, so that a lane has neighbouring ones.
constexpr int INTERLEAVED = common_divisor(OCTETS, CHUNK / 2), RUN = 2 * INTERLEAVED;
constexpr int SLABS = IS_GATHERED ? 1 : ceil_divide(GROUP_SOURCES, SLAB), STEPS = SLAB / DEPTH;
constexpr int TAPS_Z = IS_GATHERED ? 1 : Z::TAPS, TAPS_Y = IS_GATHERED ? 1 : Y::TAPS, TAPS_X = IS_GATHERED ? 1 : X::TAPS;

// The arranged filter is GROUPS x PARTS x SLABS x TAPS_Z slices.
typedef Pack<unsigned, 2> Octet[32];
typedef Octet Slice[TAPS_X][STEPS][TAPS_Y][BLOCK_OCTETS];
typedef Plane<Y, X, Source, SLAB, SOURCE_PITCH> SourcePlane;
// A stage has the slices, and then the plane, or the volume and each term's offset in it.
constexpr int SOURCE = Z::TILE * sizeof(Slice), TERM_OFFSETS = SOURCE + Volume::BYTES;
constexpr int STAGE_BYTES = IS_GATHERED ? TERM_OFFSETS + SLAB * sizeof(int) : SOURCE + SourcePlane::BYTES;
static_assert(STAGES * STAGE_BYTES == SHARED_BYTES);

INLINE int result_of(int part, int octet, int column) {
    return (part * BLOCK_OCTETS + octet / INTERLEAVED * INTERLEAVED) * 8 + column / 2 * RUN + octet % INTERLEAVED * 2 + column % 2;
}

extern "C" __global__ void arrange_filter(const Arguments a) {
    wait_for_earlier_kernels();
    const unsigned number = blockIdx.x * ARRANGING_BLOCK + threadIdx.x;
    unsigned rest = number;
    const int within = take<PER_WORD>(rest), half = take<2>(rest), quarter = take<4>(rest), column = take<8>(rest);
    const int octet = take<BLOCK_OCTETS>(rest), y = take<TAPS_Y>(rest), step = take<STEPS>(rest), x = take<TAPS_X>(rest);
    const int z = take<TAPS_Z>(rest), slab = take<SLABS>(rest), result = result_of(take<PARTS>(rest), octet, column), group = rest;
    if (group >= GROUPS) return;
    const int term = slab * SLAB + step * DEPTH + (quarter + 4 * half) * PER_WORD + within;
    const int tap_x = MERGED > 1 ? Unmerged::tap(x, result / GROUP_RESULTS) : x;
    const int tap = IS_GATHERED ? term / GROUP_SOURCES : (z * TAPS_Y + y) * Unmerged::TAPS + tap_x;
    const bool has_weight = term < (IS_GATHERED ? Volume::TERMS : GROUP_SOURCES) && result < WIDTH && tap_x >= 0;
    a.result[number] = has_weight ? a.filter[filter_offset(group, result % GROUP_RESULTS, term % GROUP_SOURCES, tap)] : STORED{};
}

typedef SumsOf<STORED, false> PlaneSums[Y::TILE][X::TILE][OCTETS];

// A row of the source is loaded once for all the taps along y that meet it.
INLINE void add_plane(PlaneSums& sums, int plane, const Slice& slice, int first_octet) {
    const int window = plane + SourcePlane::of(Tile(threadIdx.x / 32 % TILE_WARPS * 16 + lane_number() % 16)) + lane_number() / 16 * 16;
    repeat<STEPS, UNROLLS_STEPS>([&](int step) INLINED {
        repeat<X::TAPS, UNROLLS_TAPS>([&](int tap) INLINED {
            Pack<unsigned, 2> weights[Y::TAPS][OCTETS];
            UNROLLED for (int y = 0; y < Y::TAPS; ++y) UNROLLED for (int octet = 0; octet < OCTETS; ++octet)
                weights[y][octet] = slice[tap][step][y][first_octet + octet][lane_number()];
            UNROLLED for (int rx = 0; rx < X::TILE; ++rx) {
                if (X::position(rx, tap) < 0) continue;
                UNROLLED for (int y = 0; y < Y::WINDOW; ++y) {
                    if (!Y::is_used(y)) continue;
                    Fragment row;
                    load_matrices(row.words, window + SourcePlane::of(y, X::position(rx, tap), step * DEPTH));
                    UNROLLED for (int ry = 0; ry < Y::TILE; ++ry) UNROLLED for (int octet = 0; octet < OCTETS; ++octet)
                        if (Y::tap(y, ry) >= 0) sums[ry][rx][octet].add(row, weights[Y::tap(y, ry)][octet].element);
                }
            }
        });
    });
}

INLINE void add_volume(PlaneSums& sums, int first_octet) {
    const Slice& slice = shared_at<Slice>(0);
    const auto add_step = [&](int step, int end) INLINED {
        Pack<unsigned, 2> weights[OCTETS];
        UNROLLED for (int octet = 0; octet < OCTETS; ++octet) weights[octet] = slice[0][step][0][first_octet + octet][lane_number()];
        UNROLLED for (int ry = 0; ry < Y::TILE; ++ry) UNROLLED for (int rx = 0; rx < X::TILE; ++rx) {
            const int window = SOURCE + Y::position(ry, 0) * Volume::ROW_BYTES + X::position(rx, 0) * Volume::PITCH;
            const Fragment terms = gather(
                [&](int row) { return window + Volume::of(Tile(threadIdx.x / 32 % TILE_WARPS * 16 + row)); },
                [&](int depth) { return shared_at<int>(TERM_OFFSETS + (step * DEPTH + depth) * 4); }, end);
            UNROLLED for (int octet = 0; octet < OCTETS; ++octet) sums[ry][rx][octet].add(terms, weights[octet].element);
        }
    };
    repeat<Volume::TERMS / DEPTH, UNROLLS_STEPS>([&](int step) INLINED { add_step(step, DEPTH); });
    if constexpr (Volume::TERMS % DEPTH > 0) add_step(Volume::TERMS / DEPTH, Volume::TERMS % DEPTH);
}

extern "C" __global__ void __launch_bounds__(BLOCK, BLOCKS_PER_PROCESSOR) convolve(const Arguments a) {
    UNSIGNED rest = blockIdx.x;
    const int part = take<PARTS>(rest), group = take<GROUPS>(rest), first_octet = threadIdx.x / 32 / TILE_WARPS * OCTETS;
    const Box box(rest);
    const auto fetch_slice = [&](int to, int slab, int tap_z) INLINED {
        const char* const slice = (const char*)((const Slice*)a.filter + ((group * PARTS + part) * SLABS + slab) * TAPS_Z + tap_z);
        Spread<1, 1, sizeof(Slice) / 16>::each([&](int, int, int, int at) INLINED { start_copy(to + at * 16, slice + at * 16, true); });
    };
    PlaneSums sums[Z::TILE] = {};
    wait_for_earlier_kernels();

    if constexpr (IS_GATHERED) {
        Volume volume;
        volume.fetch(a.source, box, group);
        fetch_slice(0, 0, 0);
        end_group_of_copies();
        for (int term = threadIdx.x; term < SLAB; term += BLOCK) shared_at<int>(TERM_OFFSETS + term * 4) = Volume::of_term(term);
        volume.store(SOURCE);
        finish_copies<0>();
        __syncthreads();
        add_volume(sums[0], first_octet);
    } else {
        const auto fetch = [&](int round, int stage) INLINED {
            const int slab = round % SLABS, z = box.z * Z::STEP + Z::FIRST + round / SLABS, to = stage * STAGE_BYTES;
            SourcePlane::fetch(to + SOURCE, a.source, box, group * GROUP_SOURCES + slab * SLAB, GROUP_SOURCES - slab * SLAB, z, Z::has_source(z));
            UNROLLED for (int rz = 0; rz < Z::TILE; ++rz)
                if (Z::tap(round / SLABS, rz) >= 0) fetch_slice(to + rz * sizeof(Slice), slab, Z::tap(round / SLABS, rz));
        };
        in_stages(SLABS * Z::WINDOW, fetch, [&](int round, int stage) INLINED {
            __syncthreads();
            UNROLLED for (int rz = 0; rz < Z::TILE; ++rz) if (Z::tap(round / SLABS, rz) >= 0)
                add_plane(sums[rz], stage * STAGE_BYTES + SOURCE, shared_at<Slice>(stage * STAGE_BYTES + rz * sizeof(Slice)), first_octet);
        });
    }

    UNROLLED for (int half = 0; half < 2; ++half) UNROLLED for (int octet = 0; octet < OCTETS; octet += INTERLEAVED) {
        const int number = threadIdx.x / 32 % TILE_WARPS * 16 + lane_number() / 4 + 8 * half;
        const Tile tile(number);
        const int first = result_of(part, first_octet + octet, lane_number() % 4 * 2);
        float bias[RUN] = {};
        UNROLLED for (int i = 0; i < RUN; ++i) if (HAS_BIAS) bias[i] = widen(a.bias[group * GROUP_RESULTS + (first + i) % GROUP_RESULTS]);
        Run<RUN, 1, common_divisor(WIDTH, Unmerged::RESULT % MERGED * GROUP_RESULTS)> residuals[Z::TILE][Y::TILE][X::TILE];
        // All residuals are loaded first, since the compiler cannot move a load ahead of a store.
        UNROLLED for (int is_storing = !HAS_RESIDUAL; is_storing < 2; ++is_storing)
        UNROLLED for (int rz = 0; rz < Z::TILE; ++rz) UNROLLED for (int ry = 0; ry < Y::TILE; ++ry)
        UNROLLED for (int rx = 0; rx < X::TILE; ++rx) {
            const int z = box.z * Z::TILE + rz, y = (box.y + tile.y) * Y::TILE + ry, x = ((box.x + tile.x) * X::TILE + rx) * MERGED;
            const bool has_row = number < Box::TILES && box.has_sample(tile.sample) && Z::has_result(z) && y < Y::RESULT;
            const auto is_inside = [&](int at) { return has_row && first + at < WIDTH && x + (MERGED > 1) * (first + at) / GROUP_RESULTS < Unmerged::RESULT; };
            const INDEX offset = Result::of(box.sample + tile.sample, group * GROUP_RESULTS, z, y, x) + first;
            auto& residual = residuals[rz][ry][rx];
            if (!is_storing) {
                residual.load(a.residual + offset, is_inside);
                continue;
            }
            float values[RUN];
            UNROLLED for (int i = 0; i < RUN; ++i)
                values[i] = with_epilogue(sums[rz][ry][rx][octet + i / 2][2 * half + i % 2], bias[i], HAS_RESIDUAL ? residual[i] : 0);
            residual.store(a.result + offset, values, is_inside);
        }
    }
}
