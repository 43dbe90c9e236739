// wgrad of a small filter over many pixels, in any layout. A thread sums one part of the filter in registers: LANES
// filters, PART_CHANNELS channels and the axes' TAPS. A block has WIDTH parts, whose threads share the tiles of dy, and
// SPLITS blocks share each part.

// LANES is a multiple or a divisor of GROUP_RESULTS. If it spans groups, PART_CHANNELS is GROUP_SOURCES.
constexpr int SOURCE_LANES = ceil_divide(LANES, GROUP_RESULTS) * PART_CHANNELS;
constexpr int SUMS = Z::TAPS * Y::TAPS * X::TAPS * PART_CHANNELS * LANES, SHARERS = BLOCK / WIDTH;
constexpr int PARTS = RESULT_CHANNELS / LANES * (GROUP_SOURCES / PART_CHANNELS) * (FILTER_X / X::TAPS) *
                      (FILTER_Y / Y::TAPS) * (FILTER_Z / Z::TAPS);
constexpr int WEIGHTS = PARTS * SUMS;

// The place in the filter at which a part starts.
struct Part {
    int filter, channel, x, y, z;
    INLINE explicit Part(unsigned rest) {
        filter = take<RESULT_CHANNELS / LANES>(rest) * LANES;
        channel = take<GROUP_SOURCES / PART_CHANNELS>(rest) * PART_CHANNELS;
        x = take<FILTER_X / X::TAPS>(rest) * X::TAPS;
        y = take<FILTER_Y / Y::TAPS>(rest) * Y::TAPS;
        z = take<FILTER_Z / Z::TAPS>(rest) * Z::TAPS;
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK, BLOCKS_PER_PROCESSOR) sum_parts(const Arguments a) {
    wait_for_earlier_kernels();
    const int first_part = blockIdx.x % (PARTS / WIDTH) * WIDTH, split = blockIdx.x / (PARTS / WIDTH);
    const Part part(first_part + threadIdx.x % WIDTH);
    const int source_channel = part.filter / GROUP_RESULTS * GROUP_SOURCES + part.channel;

    WORKING sums[SUMS] = {};
    constexpr UNSIGNED TILES = (UNSIGNED)BATCH * Z::TILES * Y::TILES * X::TILES;
#pragma unroll 1
    for (UNSIGNED tile = split * SHARERS + threadIdx.x / WIDTH; tile < TILES; tile += SPLITS * SHARERS) {
        UNSIGNED rest = tile;
        const int tile_x = take<X::TILES>(rest), tile_y = take<Y::TILES>(rest), tile_z = take<Z::TILES>(rest), sample = rest;
        const auto is_inside = [&](int ry, int rx) {
            return Y::has_result(tile_y * Y::TILE + ry) && X::has_result(tile_x * X::TILE + rx);
        };
        const STORED* const results = a.result + Result::of(sample, part.filter, tile_z, tile_y * Y::TILE, tile_x * X::TILE);
        Run<LANES, Result::CHANNEL, LANES> dy[Y::TILE][X::TILE];
        UNROLLED for (int ry = 0; ry < Y::TILE; ++ry) UNROLLED for (int rx = 0; rx < X::TILE; ++rx)
            dy[ry][rx].load(results + Result::of(0, 0, 0, ry, rx), Whole{is_inside(ry, rx)});

        const int z0 = tile_z * Z::STEP + Z::FIRST + part.z * Z::DILATION;
        const int y0 = tile_y * Y::STEP + Y::FIRST + part.y * Y::DILATION;
        const int x0 = tile_x * X::STEP + X::FIRST + part.x * X::DILATION;
        const STORED* const window = a.source + Source::of(sample, source_channel, z0, y0, x0);
        repeat<Z::TAPS * Y::WINDOW, true>([&](int number) INLINED {
            const int tap_z = number / Y::WINDOW, y = number % Y::WINDOW, z = Z::position(0, tap_z);
            const bool has_row = Z::has_source(z0 + z) && Y::has_source(y0 + y);
            Run<SOURCE_LANES, Source::CHANNEL, SOURCE_LANES> row[X::WINDOW];
            UNROLLED for (int x = 0; x < X::WINDOW; ++x)
                row[x].load(window + Source::of(0, 0, z, y, x), Whole{has_row && X::has_source(x0 + x)});
            UNROLLED for (int ry = 0; ry < Y::TILE; ++ry) UNROLLED for (int rx = 0; rx < X::TILE; ++rx) {
                // A zero in place of dy would carry a NaN in x to taps that never meet it.
                if (Y::tap(y, ry) < 0 || !is_inside(ry, rx)) continue;
                UNROLLED for (int tap = 0; tap < X::TAPS; ++tap) UNROLLED for (int c = 0; c < PART_CHANNELS; ++c)
                UNROLLED for (int lane = 0; lane < LANES; ++lane) {
                    const int at = (((tap_z * Y::TAPS + Y::tap(y, ry)) * X::TAPS + tap) * PART_CHANNELS + c) * LANES + lane;
                    const WORKING value = row[X::position(rx, tap)][lane / GROUP_RESULTS * PART_CHANNELS + c];
                    sums[at] = fma(value, dy[ry][rx][lane], sums[at]);
                }
            }
        });
    }

    constexpr int MOST = 16384 / sizeof(WORKING) / BLOCK, AT_ONCE = ceil_divide(SUMS, ceil_divide(SUMS, MOST));
    __shared__ WORKING shared[AT_ONCE][BLOCK + WIDTH];
    WORKING* const partial = a.partial + (INDEX)split * WEIGHTS + first_part * SUMS;
    UNROLLED for (int first = 0; first < SUMS; first += AT_ONCE) {
        if (first) __syncthreads();
        UNROLLED for (int i = 0; i < AT_ONCE; ++i) if (first + i < SUMS) shared[i][threadIdx.x] = sums[first + i];
        __syncthreads();
#pragma unroll 1
        for (int i = threadIdx.x; i < AT_ONCE * WIDTH && first * WIDTH + i < SUMS * WIDTH; i += BLOCK) {
            WORKING total = 0;
#pragma unroll 16
            for (int sharer = 0; sharer < SHARERS; ++sharer) total += shared[i / WIDTH][sharer * WIDTH + i % WIDTH];
            partial[first * WIDTH + i] = total;
        }
    }
}

extern "C" __global__ void __launch_bounds__(ADDING_BLOCK) add_splits(const Arguments a) {
    add_up_splits<WEIGHTS>(a.partial, [&](unsigned rest, WORKING total) {
        const int within = take<WIDTH>(rest), lane = take<LANES>(rest), c = take<PART_CHANNELS>(rest);
        const int x = take<X::TAPS>(rest), y = take<Y::TAPS>(rest), z = take<Z::TAPS>(rest);
        const Part part(rest * WIDTH + within);
        a.filter[Weights::of(part.filter + lane, part.channel + c, part.z + z, part.y + y, part.x + x)] = Narrow<STORED>::of(total);
    });
}
