// The product of spectra that a convolution becomes: result[g, p, q] = scale * the sum over j of
// left[g, p, j] * right[g, q, j], at each frequency. Either may be conjugated.

struct alignas(2 * sizeof(TARGET)) Complex { TARGET re, im; };

// Strides count whole spectra.
struct Operand { Complex* start; long long g, p, q, j; };

// Mirrored in spectra.py.
struct Arguments {
    Operand result, left, right;
    long long frequencies, groups, ps, qs, js, conjugate_left, conjugate_right;
    double scale;
};

constexpr int TERMS_AT_ONCE = 4 / VECTOR_WIDTH;

// A thread takes VECTOR_WIDTH frequencies of a spectrum, `step` apart, which share its divisions and load side by side.
extern "C" __global__ void multiply(const Arguments a) {
    const long long step = (a.frequencies + VECTOR_WIDTH - 1) / VECTOR_WIDTH, count = step * a.groups * a.ps * a.qs;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (long long)gridDim.x * blockDim.x) {
        const INDEX plane = (INDEX)i / (INDEX)step, first = (INDEX)i % (INDEX)step;
        const INDEX q = plane % (INDEX)a.qs, p = plane / (INDEX)a.qs % (INDEX)a.ps, g = plane / (INDEX)a.qs / (INDEX)a.ps;
        const Complex* left = a.left.start + (g * a.left.g + p * a.left.p) * a.frequencies + first;
        const Complex* right = a.right.start + (g * a.right.g + q * a.right.q) * a.frequencies + first;
        Complex* const result = a.result.start + (g * a.result.g + p * a.result.p + q * a.result.q) * a.frequencies + first;
        Complex sums[VECTOR_WIDTH] = {};
#pragma unroll TERMS_AT_ONCE
        for (long long j = 0; j < a.js; ++j, left += a.left.j * a.frequencies, right += a.right.j * a.frequencies) {
#pragma unroll
            for (int k = 0; k < VECTOR_WIDTH; ++k) {
                const long long at = first + k * step < a.frequencies ? k * step : 0;
                const Complex l = left[at], r = right[at];
                const TARGET l_im = a.conjugate_left ? -l.im : l.im, r_im = a.conjugate_right ? -r.im : r.im;
                sums[k].re += l.re * r.re - l_im * r_im;
                sums[k].im += l.re * r_im + l_im * r.re;
            }
        }
        const TARGET scale = a.scale;
#pragma unroll
        for (int k = 0; k < VECTOR_WIDTH; ++k)
            if (first + k * step < a.frequencies) result[k * step] = {sums[k].re * scale, sums[k].im * scale};
    }
}
