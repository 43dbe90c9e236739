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

extern "C" __global__ void multiply(const Arguments a) {
    const long long count = a.frequencies * a.groups * a.ps * a.qs;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (long long)gridDim.x * blockDim.x) {
        const INDEX plane = (INDEX)i / (INDEX)a.frequencies, frequency = (INDEX)i % (INDEX)a.frequencies;
        const INDEX q = plane % (INDEX)a.qs, p = plane / (INDEX)a.qs % (INDEX)a.ps, g = plane / (INDEX)a.qs / (INDEX)a.ps;
        const Complex* left = a.left.start + (g * a.left.g + p * a.left.p) * a.frequencies + frequency;
        const Complex* right = a.right.start + (g * a.right.g + q * a.right.q) * a.frequencies + frequency;
        TARGET re = 0, im = 0;
#pragma unroll 4
        for (long long j = 0; j < a.js; ++j, left += a.left.j * a.frequencies, right += a.right.j * a.frequencies) {
            const Complex l = *left, r = *right;
            const TARGET l_im = a.conjugate_left ? -l.im : l.im, r_im = a.conjugate_right ? -r.im : r.im;
            re += l.re * r.re - l_im * r_im;
            im += l.re * r_im + l_im * r.re;
        }
        const TARGET scale = a.scale;
        a.result.start[(g * a.result.g + p * a.result.p + q * a.result.q) * a.frequencies + frequency] = {re * scale, im * scale};
    }
}
