// Forward and dgrad with few channels in a group, in any layout. A team of threads computes a rectangle of one group's
// results. Each plane of the source that it depends on passes through shared memory in turn.

constexpr int TEAM = TEAM_ROWS * TEAM_COLUMNS, TEAMS = BLOCK / TEAM;
// Shared memory is read in chunks of 16 bytes. A thread's window starts SKEW elements into a chunk.
constexpr int CHUNK = 16 / sizeof(WORKING), SKEW = X::FIRST - floor_divide(X::FIRST, CHUNK) * CHUNK;
constexpr int CHUNKS_PER_STEP = X::STEP / CHUNK, WINDOW_CHUNKS = ceil_divide(SKEW + X::WINDOW, CHUNK);
constexpr int ROWS = (TEAM_ROWS - 1) * Y::STEP + Y::WINDOW;
constexpr int ROW_CHUNKS = (TEAM_COLUMNS - 1) * CHUNKS_PER_STEP + WINDOW_CHUNKS;
constexpr int LOADS = ceil_divide(ROWS * ROW_CHUNKS, TEAM);
constexpr int TAP_CHUNKS = ceil_divide(X::TAPS, CHUNK), TAP_ROWS = Z::TAPS * Y::TAPS;

typedef Pack<WORKING, CHUNK> Chunk;
// Chunk i is at [i % CHUNKS_PER_STEP][i / CHUNKS_PER_STEP], so that neighbouring threads read neighbouring banks.
constexpr int PITCH = ceil_divide(ROW_CHUNKS, CHUNKS_PER_STEP);
typedef Chunk Row[CHUNKS_PER_STEP][PITCH];
typedef Chunk Filter[GROUP_RESULTS][TAP_ROWS][TAP_CHUNKS];
typedef WORKING Sums[GROUP_RESULTS][Y::TILE][X::TILE];

// A filter is separable if each row is a multiple of one of them, the pivot's, to within the rounding of every weight.
struct Factors { WORKING of_row[FINDS_FACTORS ? TAP_ROWS : 1]; int pivot_row; bool is_separable; };

INLINE WORKING weight_at(const Filter& filter, int row, int tap) { return filter[0][row][tap / CHUNK].element[tap % CHUNK]; }

// The whole team calls this once `is_separable` is true, and its results hold after the next barrier.
INLINE void find_factors(Factors& factors, const Filter& filter, int member) {
    // The pivot is the largest weight near the centre, where a derivative has a zero. It need not be the largest of all.
    int pivot_row = 0, pivot_tap = 0;
    WORKING pivot = 0;
    UNROLLED for (int corner = 0; corner < 8; ++corner) {
        const int z = (Z::TAPS - 1 + corner / 4 * 2 * (Z::TAPS > 1)) / 2, y = (Y::TAPS - 1) / 2 + corner / 2 % 2;
        const int row = z * Y::TAPS + y, tap = (X::TAPS - 1) / 2 + corner % 2;
        if (fabs(weight_at(filter, row, tap)) > fabs(pivot)) pivot = weight_at(filter, row, tap), pivot_row = row, pivot_tap = tap;
    }
    if (member == 0) factors.pivot_row = pivot_row;
    constexpr WORKING ROUNDING = sizeof(WORKING) == 4 ? 0x1p-19 : 0x1p-47, UNDERFLOW = 0x1p-100, MAX_FACTOR = 1024;
    for (int i = member; i < TAP_ROWS * X::TAPS; i += TEAM) {
        const int row = i / X::TAPS, tap = i % X::TAPS;
        const WORKING factor = weight_at(filter, row, pivot_tap) / pivot, weight = weight_at(filter, row, tap);
        const WORKING error = fabs(fma(factor, weight_at(filter, pivot_row, tap), -weight));
        if (tap == 0) factors.of_row[row] = factor;
        // A NaN or an infinity anywhere fails this test.
        const bool is_close = error - ROUNDING * fabs(weight) <= UNDERFLOW * fabs(pivot) && fabs(factor) <= MAX_FACTOR;
        if (!is_close) factors.is_separable = false;
    }
}

// Adds COUNT taps of each row of the filter's plane `tap_z`. They start at a chunk, and their window at a step.
// IN_PASSES, each row of the window is filtered once, by the pivot's row, and then scaled for each result.
template <int COUNT, bool IN_PASSES>
INLINE void accumulate(Sums& sums, const Row* rows, int step, const Filter& filter, const Factors& factors, int tap_z, int first_chunk) {
    constexpr int CHUNKS = ceil_divide(SKEW + X::WINDOW_OF<COUNT>, CHUNK);
    repeat<Y::WINDOW, IS_UNROLLED>([&](int y) INLINED {
        Chunk row[CHUNKS];
        UNROLLED for (int i = 0; i < CHUNKS; ++i) row[i] = rows[y][i % CHUNKS_PER_STEP][step + i / CHUNKS_PER_STEP];
        const auto add_row = [&](WORKING* totals, const Chunk* taps) INLINED {
            UNROLLED for (int first = 0; first < COUNT; first += CHUNK) {
                const Chunk weights = taps[first_chunk + first / CHUNK];
                UNROLLED for (int i = 0; i < CHUNK; ++i) UNROLLED for (int rx = 0; rx < X::TILE; ++rx) {
                    if (first + i >= COUNT || X::position(rx, first + i) < 0) continue;
                    const int at = SKEW + X::position(rx, first + i);
                    totals[rx] = fma(row[at / CHUNK].element[at % CHUNK], weights.element[i], totals[rx]);
                }
            }
        };
        WORKING filtered[X::TILE] = {};
        if constexpr (IN_PASSES) add_row(filtered, filter[0][factors.pivot_row]);
        UNROLLED for (int ry = 0; ry < Y::TILE; ++ry) {
            if (Y::tap(y, ry) < 0) continue;
            const int tap_row = tap_z * Y::TAPS + Y::tap(y, ry);
            if constexpr (IN_PASSES) {
                UNROLLED for (int rx = 0; rx < X::TILE; ++rx) sums[0][ry][rx] = fma(filtered[rx], factors.of_row[tap_row], sums[0][ry][rx]);
            } else {
                UNROLLED for (int k = 0; k < GROUP_RESULTS; ++k) add_row(sums[k][ry], filter[k][tap_row]);
            }
        }
    });
}

// A long row of taps goes in segments, which bounds the code and the registers.
template <bool IN_PASSES>
INLINE void add_plane(Sums& sums, const Row* rows, int step, const Filter& filter, const Factors& factors, int tap_z) {
    constexpr int SEGMENTS = X::TAPS / SEGMENT, REST = X::TAPS % SEGMENT, CHUNKS = SEGMENT / CHUNK;
    if constexpr (SEGMENTS > 0) {
#pragma unroll 1
        for (int i = 0; i < SEGMENTS; ++i)
            accumulate<SEGMENT, IN_PASSES>(sums, rows, step + i * SEGMENT_STEPS, filter, factors, tap_z, i * CHUNKS);
    }
    if constexpr (REST > 0)
        accumulate<REST, IN_PASSES>(sums, rows, step + SEGMENTS * SEGMENT_STEPS, filter, factors, tap_z, SEGMENTS * CHUNKS);
}

extern "C" __global__ void __launch_bounds__(BLOCK) convolve(const Arguments a) {
    __shared__ Row planes[TEAMS][ROWS];
    __shared__ Filter filters[TEAMS][GROUP_SOURCES];
    __shared__ Factors factors[TEAMS];
    wait_for_earlier_kernels();
    const int team = TEAMS > 1 ? threadIdx.x / TEAM : 0, member = TEAMS > 1 ? threadIdx.x % TEAM : threadIdx.x;
    const int member_x = member % TEAM_COLUMNS, member_y = member / TEAM_COLUMNS;
    UNSIGNED rest = (UNSIGNED)blockIdx.x * TEAMS + team;
    const int group = take<GROUPS>(rest);
    const int first_x = take<ceil_divide(X::TILES, TEAM_COLUMNS)>(rest) * TEAM_COLUMNS;
    const int first_y = take<ceil_divide(Y::TILES, TEAM_ROWS)>(rest) * TEAM_ROWS, tile_z = take<Z::TILES>(rest);
    // A team past the end must still reach every barrier.
    const bool is_working = TEAMS == 1 || rest < BATCH;
    const int sample = rest, z0 = tile_z * Z::STEP + Z::FIRST;
    const int y0 = first_y * Y::STEP + Y::FIRST, x0 = first_x * X::STEP + X::FIRST - SKEW;

    // The next plane is on its way to these registers while the last one is used.
    Run<CHUNK, Source::X, X::SOURCE> fetched[LOADS];
    const auto fetch = [&](int pass) {
        const int channel = group * GROUP_SOURCES + pass / Z::WINDOW, z = z0 + pass % Z::WINDOW;
        UNROLLED for (int i = 0; i < LOADS; ++i) {
            const unsigned number = i * TEAM + member, row = number / ROW_CHUNKS;
            const int y = y0 + row, x = x0 + number % ROW_CHUNKS * CHUNK;
            const bool has_row = is_working && row < ROWS && Z::has_source(z) && Y::has_source(y);
            fetched[i].load(a.source + Source::of(sample, channel, z, y, x), [&](int at) {
                return has_row && X::has_source(x + at);
            });
        }
    };
    fetch(0);
    for (int i = member; i < GROUP_SOURCES * GROUP_RESULTS * TAP_ROWS * X::TAPS; i += TEAM) {
        unsigned rest = i;
        const int tap = take<X::TAPS>(rest), row = take<TAP_ROWS>(rest), k = take<GROUP_RESULTS>(rest), c = rest;
        filters[team][c][k][row][tap / CHUNK].element[tap % CHUNK] = widen(a.filter[filter_offset(group, k, c, row * X::TAPS + tap)]);
    }
    if constexpr (FINDS_FACTORS) {
        if (member == 0) factors[team].is_separable = true;
        __syncthreads();
        find_factors(factors[team], filters[team][0], member);
    }

    Sums sums[Z::TILE] = {};
#pragma unroll 1
    for (int pass = 0; pass < GROUP_SOURCES * Z::WINDOW; ++pass) {
        if (pass) __syncthreads();
        UNROLLED for (int i = 0; i < LOADS; ++i) {
            const unsigned number = i * TEAM + member, row = number / ROW_CHUNKS, at = number % ROW_CHUNKS;
            Chunk chunk;
            UNROLLED for (int k = 0; k < CHUNK; ++k) chunk.element[k] = fetched[i][k];
            if (row < ROWS) planes[team][row][at % CHUNKS_PER_STEP][at / CHUNKS_PER_STEP] = chunk;
        }
        __syncthreads();
        if (pass + 1 < GROUP_SOURCES * Z::WINDOW) fetch(pass + 1);
        const Row* const rows = planes[team] + member_y * Y::STEP;
        const Filter& filter = filters[team][pass / Z::WINDOW];
        UNROLLED for (int rz = 0; rz < Z::TILE; ++rz) {
            const int tap_z = Z::tap(pass % Z::WINDOW, rz);
            if (tap_z < 0) continue;
            if (FINDS_FACTORS && factors[team].is_separable) add_plane<FINDS_FACTORS>(sums[rz], rows, member_x, filter, factors[team], tap_z);
            else add_plane<false>(sums[rz], rows, member_x, filter, factors[team], tap_z);
        }
    }

    UNROLLED for (int k = 0; k < GROUP_RESULTS; ++k) {
        const int channel = group * GROUP_RESULTS + k, x = (first_x + member_x) * X::TILE;
        const WORKING bias = HAS_BIAS ? widen(a.bias[channel]) : 0;
        UNROLLED for (int rz = 0; rz < Z::TILE; ++rz) UNROLLED for (int ry = 0; ry < Y::TILE; ++ry) {
            const int z = tile_z * Z::TILE + rz, y = (first_y + member_y) * Y::TILE + ry;
            const auto is_inside = [&](int at) { return is_working && Z::has_result(z) && y < Y::RESULT && x + at < X::RESULT; };
            const INDEX offset = Result::of(sample, channel, z, y, x);
            Run<X::TILE, Result::X, X::RESULT> residual;
            residual.load(a.residual + offset, [&](int at) { return HAS_RESIDUAL && is_inside(at); });
            WORKING* const values = sums[rz][k][ry];
            UNROLLED for (int rx = 0; rx < X::TILE; ++rx) values[rx] = with_epilogue(values[rx], bias, residual[rx]);
            residual.store(a.result + offset, values, is_inside);
        }
    }
}
