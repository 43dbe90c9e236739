/* As much of rocBLAS as MIOpen's GEMM solvers need in float32. They are the ones here that use a workspace. */
#include "double.h"

#include <rocblas/rocblas.h>

struct _rocblas_handle {
    hipStream_t stream;
    rocblas_atomics_mode atomics;
};

/* Element (i, j) is at i * row + j * column. */
struct matrix {
    float *elements;
    size_t row, column;
};

struct product {
    struct matrix a, b, c;
    int m, n, k;
    float alpha, beta;
};

rocblas_status rocblas_create_handle(rocblas_handle *handle) {
    *handle = calloc(1, sizeof **handle);
    return rocblas_status_success;
}

rocblas_status rocblas_destroy_handle(rocblas_handle handle) {
    free(handle);
    return rocblas_status_success;
}

rocblas_status rocblas_set_stream(rocblas_handle handle, hipStream_t stream) {
    handle->stream = stream;
    return rocblas_status_success;
}

rocblas_status rocblas_get_atomics_mode(rocblas_handle handle, rocblas_atomics_mode *mode) {
    *mode = handle->atomics;
    return rocblas_status_success;
}

rocblas_status rocblas_set_atomics_mode(rocblas_handle handle, rocblas_atomics_mode mode) {
    handle->atomics = mode;
    return rocblas_status_success;
}

static struct matrix locate(const void *device, rocblas_operation operation, int rows, int columns, int leading) {
    bool plain = operation == rocblas_operation_none;
    struct matrix matrix = {NULL, plain ? 1 : leading, plain ? leading : 1};
    size_t last = (rows - 1) * matrix.row + (columns - 1) * matrix.column;
    matrix.elements = (float *)behind(device, (last + 1) * sizeof(float));
    return matrix;
}

#define AT(matrix, i, j) (matrix).elements[(i) * (matrix).row + (j) * (matrix).column]

static void multiply(void *payload) {
    struct product *p = payload;
    for (int j = 0; j < p->n; j++) {
        for (int i = 0; i < p->m; i++) {
            double sum = 0;
            for (int term = 0; term < p->k; term++) sum += (double)AT(p->a, i, term) * AT(p->b, term, j);
            AT(p->c, i, j) = p->alpha * sum + (p->beta ? p->beta * AT(p->c, i, j) : 0);
        }
    }
}

rocblas_status (rocblas_gemm_ex)(rocblas_handle handle, rocblas_operation a_operation, rocblas_operation b_operation,
                                 int m, int n, int k, const void *alpha, const void *a, rocblas_datatype a_type,
                                 int lda, const void *b, rocblas_datatype b_type, int ldb, const void *beta,
                                 const void *c, rocblas_datatype c_type, int ldc, void *d, rocblas_datatype d_type,
                                 int ldd, rocblas_datatype compute_type, rocblas_gemm_algo algorithm,
                                 int32_t solution, uint32_t flags) {
    LOCKED;
    struct product product = {
        locate(a, a_operation, m, k, lda),
        locate(b, b_operation, k, n, ldb),
        locate(d, rocblas_operation_none, m, n, ldd),
        m, n, k, *(const float *)alpha, *(const float *)beta,
    };
    hipError_t error;
    if (a_type != rocblas_datatype_f32_r || c != d)
        error = fault(hipErrorNotSupported, "this rocblas_gemm_ex is not simulated");
    else if (!product.a.elements || !product.b.elements || !product.c.elements)
        error = fault(hipErrorIllegalAddress, "rocblas_gemm_ex is given a matrix that is not device memory");
    else
        error = enqueue(handle->stream, multiply, &product, sizeof product);
    return error ? rocblas_status_internal_error : rocblas_status_success;
}
