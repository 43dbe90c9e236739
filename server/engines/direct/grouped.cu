// Forward and dgrad, channels-last. A thread computes LANES neighbouring channels of a tile in registers.

// LANES is a multiple or a divisor of GROUP_RESULTS.
constexpr int SOURCE_LANES = ceil_divide(LANES, GROUP_RESULTS) * GROUP_SOURCES;

// The arranged filter is taps x GROUP_SOURCES x RESULT_CHANNELS.
extern "C" __global__ void arrange_filter(const Arguments a) {
    wait_for_earlier_kernels();
    const unsigned number = blockIdx.x * ARRANGING_BLOCK + threadIdx.x;
    unsigned rest = number;
    const int result = take<GROUP_RESULTS>(rest), group = take<GROUPS>(rest), source = take<GROUP_SOURCES>(rest);
    if (rest < Z::TAPS * Y::TAPS * X::TAPS) a.result[number] = a.filter[filter_offset(group, result, source, rest)];
}

extern "C" __global__ void __launch_bounds__(BLOCK) convolve(const Arguments a) {
    wait_for_earlier_kernels();
    UNSIGNED rest = (UNSIGNED)blockIdx.x * BLOCK + threadIdx.x;
    const int channel = take<RESULT_CHANNELS / LANES>(rest) * LANES;
    const int tile_x = take<X::TILES>(rest), tile_y = take<Y::TILES>(rest), tile_z = take<Z::TILES>(rest);
    if (rest >= BATCH) return;
    const int sample = rest, source_channel = channel / GROUP_RESULTS * GROUP_SOURCES;
    const int z0 = tile_z * Z::STEP + Z::FIRST, y0 = tile_y * Y::STEP + Y::FIRST, x0 = tile_x * X::STEP + X::FIRST;
    const STORED* const window = a.source + Source::of(sample, source_channel, z0, y0, x0);

    WORKING sums[Z::TILE][Y::TILE][X::TILE][LANES] = {};
    repeat<Z::WINDOW * Y::WINDOW, IS_UNROLLED>([&](int number) INLINED {
        const int z = number / Y::WINDOW, y = number % Y::WINDOW;
        const bool has_row = Z::has_source(z0 + z) && Y::has_source(y0 + y);
        Run<SOURCE_LANES, 1, SOURCE_LANES> row[X::WINDOW];
        UNROLLED for (int x = 0; x < X::WINDOW; ++x)
            row[x].load(window + Source::of(0, 0, z, y, x), Whole{has_row && X::has_source(x0 + x)});
        UNROLLED for (int rz = 0; rz < Z::TILE; ++rz) UNROLLED for (int ry = 0; ry < Y::TILE; ++ry) {
            if (Z::tap(z, rz) < 0 || Y::tap(y, ry) < 0) continue;
            const int first_tap = (Z::tap(z, rz) * Y::TAPS + Y::tap(y, ry)) * X::TAPS;
            UNROLLED for (int tap = 0; tap < X::TAPS; ++tap) UNROLLED for (int c = 0; c < GROUP_SOURCES; ++c) {
                Run<LANES, 1, LANES> weights;
                weights.load(a.filter + channel + ((first_tap + tap) * GROUP_SOURCES + c) * RESULT_CHANNELS, Whole{true});
                UNROLLED for (int rx = 0; rx < X::TILE; ++rx) {
                    if (X::position(rx, tap) < 0) continue;
                    UNROLLED for (int lane = 0; lane < LANES; ++lane) {
                        const WORKING value = row[X::position(rx, tap)][lane / GROUP_RESULTS * GROUP_SOURCES + c];
                        sums[rz][ry][rx][lane] = fma(value, weights[lane], sums[rz][ry][rx][lane]);
                    }
                }
            }
        }
    });

    Run<LANES, 1, LANES> bias, residuals[Z::TILE][Y::TILE][X::TILE];
    bias.load(a.bias + channel, Whole{HAS_BIAS});
    // All residuals are loaded first, since the compiler cannot move a load ahead of a store.
    UNROLLED for (int is_storing = 0; is_storing < 2; ++is_storing)
    UNROLLED for (int rz = 0; rz < Z::TILE; ++rz) UNROLLED for (int ry = 0; ry < Y::TILE; ++ry)
    UNROLLED for (int rx = 0; rx < X::TILE; ++rx) {
        const int z = tile_z * Z::TILE + rz, y = tile_y * Y::TILE + ry, x = tile_x * X::TILE + rx;
        const bool is_inside = Z::has_result(z) && Y::has_result(y) && X::has_result(x);
        const INDEX offset = Result::of(sample, channel, z, y, x);
        auto& residual = residuals[rz][ry][rx];
        if (!is_storing) {
            residual.load(a.residual + offset, Whole{HAS_RESIDUAL && is_inside});
            continue;
        }
        WORKING* const values = sums[rz][ry][rx];
        UNROLLED for (int lane = 0; lane < LANES; ++lane) values[lane] = with_epilogue(values[lane], bias[lane], residual[lane]);
        residual.store(a.result + offset, values, Whole{is_inside});
    }
}
