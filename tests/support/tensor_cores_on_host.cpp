// Stands in for cuda/tensor_cores.cu, with the layouts that the PTX manual gives for ldmatrix and mma.

#include <deque>

struct Half;
struct BFloat;

alignas(128) static char dynamic_shared[227 * 1024];
static unsigned dynamic_bytes;

template <typename T> T& shared_at(int offset) {
    if (offset < 0 || offset + sizeof(T) > dynamic_bytes || offset % alignof(T)) __builtin_trap();
    return *(T*)(dynamic_shared + offset);
}

// Until a thread has waited for a copy, its target holds NaNs.
struct alignas(16) Copied { unsigned words[4]; };
struct PendingCopy { unsigned group; int to; Copied data; };
static std::deque<PendingCopy> pending_copies[1024];
static unsigned copy_groups[1024];

inline void start_copy(int to, const void* from, bool is_inside) {
    pending_copies[threadIdx.x].push_back({copy_groups[threadIdx.x], to, is_inside ? *(const Copied*)from : Copied{}});
    shared_at<Copied>(to) = {~0u, ~0u, ~0u, ~0u};
}
inline void end_group_of_copies() { ++copy_groups[threadIdx.x]; }
template <int LATEST> void finish_copies() {
    for (auto& queue = pending_copies[threadIdx.x]; !queue.empty() && queue.front().group + LATEST < copy_groups[threadIdx.x]; queue.pop_front())
        shared_at<Copied>(queue.front().to) = queue.front().data;
}

// Returns what each lane of the warp gave. Two tables take turns, since a lane may be one call ahead of the others.
struct Given { unsigned words[6]; };
inline const Given* exchange(Given own) {
    static Given tables[2][1024];
    static Barrier barriers[32];
    Barrier& barrier = barriers[threadIdx.x / 32];
    Given* const table = tables[barrier.passed % 2];
    table[threadIdx.x] = own;
    barrier.wait(32);
    return table + threadIdx.x / 32 * 32;
}

inline const Given* exchange_rows(int row) {
    Given own;
    memcpy(own.words, &shared_at<Copied>(row), 16);
    return exchange(own);
}
inline void load_matrices(unsigned* to, int row) {
    const Given* const rows = exchange_rows(row);
    for (int i = 0; i < 4; ++i) to[i] = rows[8 * i + threadIdx.x % 32 / 4].words[threadIdx.x % 4];
}
inline void load_transposed_matrices(unsigned* to, int row) {
    const Given* const rows = exchange_rows(row);
    const int column = threadIdx.x % 32 / 4;
    const auto element = [&](int row) { return rows[row].words[column / 2] >> column % 2 * 16 & 0xffff; };
    for (int i = 0; i < 4; ++i) to[i] = element(8 * i + threadIdx.x % 4 * 2) | element(8 * i + threadIdx.x % 4 * 2 + 1) << 16;
}

inline float unpacked(unsigned word, int at, const Half*) { return half_of_pair_to_float(word, at); }
inline float unpacked(unsigned word, int at, const BFloat*) { return __uint_as_float(word >> 16 * at << 16); }
inline float unpacked(unsigned word, int, const float*) { return __uint_as_float(word & 0xffffe000); }

template <typename T> void multiply_matrices(float* sums, const unsigned* a, const unsigned* b, T type) {
    const Given* const lanes = exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
    for (int i = 0; i < 4; ++i) {
        const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        double total = sums[i];
        for (int word = 0; word < 8; ++word) for (int at = 0; at < 4 / sizeof(T); ++at)
            total += (double)unpacked(lanes[4 * row + word % 4].words[i / 2 + word / 4 * 2], at, &type) *
                     unpacked(lanes[4 * column + word % 4].words[4 + word / 4], at, &type);
        sums[i] = total;
    }
}
