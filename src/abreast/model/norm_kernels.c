/* The passes of synchronised BatchNorm over float32, for `compiled_norm.py`.
 *
 * A tensor is `outer` x `channels` x `inner` numbers with no gaps. Sums are made in double.
 * `statistics` holds each channel's mean, and then each one's variance.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define KERNEL __attribute__((target_clones("avx2", "default"))) static
#else
#define KERNEL static
#endif

typedef struct {
    size_t outer, channels, inner;
} Shape;

/* Add, for each channel, all `a` to `plain` and all `a * (b - centre)` to `products`. */
KERNEL void add_up(Shape s, const float *a, const float *b, const float *centre, double *plain,
                   double *products) {
    for (size_t row = 0; row < s.outer; row++) {
        if (s.inner == 1) {
#pragma omp simd
            for (size_t c = 0; c < s.channels; c++) {
                plain[c] += a[c];
                products[c] += (double)a[c] * (b[c] - centre[c]);
            }
            a += s.channels, b += s.channels;
            continue;
        }
        for (size_t c = 0; c < s.channels; c++, a += s.inner, b += s.inner) {
            double one = 0, other = 0;
#pragma omp simd simdlen(16) reduction(+ : one, other)
            for (size_t i = 0; i < s.inner; i++) {
                one += a[i];
                other += (double)a[i] * (b[i] - centre[c]);
            }
            plain[c] += one, products[c] += other;
        }
    }
}

/* Fill `out` with `(x - mean) * slope + offset`, plus `extra * gain` if there is an `extra`. */
KERNEL void combine(Shape s, float *out, const float *x, const float *mean, const float *slope,
                    const float *offset, const float *extra, const float *gain) {
#define FILL(n, c)                                                               \
    _Pragma("omp simd") for (size_t i = 0; i < n; i++)                           \
        out[i] = (x[i] - mean[c]) * slope[c] + offset[c];                        \
    if (extra) {                                                                 \
        _Pragma("omp simd") for (size_t i = 0; i < n; i++) out[i] += extra[i] * gain[c]; \
        extra += n;                                                              \
    }                                                                            \
    out += n, x += n;
    for (size_t row = 0; row < s.outer; row++) {
        if (s.inner == 1) {
            FILL(s.channels, i)
        } else {
            for (size_t c = 0; c < s.channels; c++) { FILL(s.inner, c) }
        }
    }
}

/* Only abreast calls what follows, with addresses as whole numbers, and 0 for what is absent.
 * Each begins with a shape, and gets zeroed room for three doubles to a channel. */
#define AT(number) PyLong_AsVoidPtr(args[3 + number])
#define REAL(number) PyFloat_AsDouble(args[3 + number])
#define FUNCTION(name)                                                                            \
    static void name(Shape s, size_t n, void *room, PyObject *const *args);                       \
    static PyObject *call_##name(PyObject *self, PyObject *const *args, Py_ssize_t count) {       \
        Shape s = {PyLong_AsSize_t(args[0]), PyLong_AsSize_t(args[1]), PyLong_AsSize_t(args[2])}; \
        void *room = calloc(3 * s.channels + 1, sizeof(double));                                  \
        if (!room) return PyErr_NoMemory();                                                       \
        name(s, s.channels, room, args);                                                          \
        free(room);                                                                               \
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);                                      \
    }                                                                                             \
    static void name(Shape s, size_t n, void *room, PyObject *const *args)

FUNCTION(moments) { /* x, totals: the rows, the sums, and the sums of squares */
    const float *x = AT(0);
    double *totals = memset(AT(1), 0, (2 * n + 1) * sizeof(double));
    totals[0] = (double)(s.outer * s.inner);
    add_up(s, x, x, room, totals + 1, totals + 1 + n);
}

FUNCTION(statistics) { /* totals, statistics, running mean, running variance, momentum */
    const double *totals = AT(0), rows = totals[0], momentum = REAL(4);
    float *found = AT(1), *running_mean = AT(2), *running_variance = AT(3);
    for (size_t c = 0; c < n; c++) {
        double mean = totals[1 + c] / rows, variance = totals[1 + n + c] / rows - mean * mean;
        found[c] = mean, found[n + c] = variance = variance < 0 ? 0 : variance;
        if (!running_mean) continue;
        double unbiased = variance * rows / (rows - 1);
        running_mean[c] = running_mean[c] * (1 - momentum) + mean * momentum;
        running_variance[c] = running_variance[c] * (1 - momentum) + unbiased * momentum;
    }
}

FUNCTION(normalise) { /* x, statistics, eps, weight, bias, result */
    const float *found = AT(1), *weight = AT(3), *bias = AT(4);
    float *gain = room, eps = REAL(2);
    for (size_t c = 0; c < n; c++) gain[c] = (weight ? weight[c] : 1) / sqrtf(found[n + c] + eps);
    combine(s, AT(5), AT(0), found, gain, bias ? bias : gain + n, NULL, NULL);
}

FUNCTION(gradient_sums) { /* x, statistics, eps, gradient, the weight's, the bias's, both again */
    const float *found = AT(1), eps = REAL(2);
    float *of_weight = AT(4), *of_bias = AT(5), *both = AT(6);
    double *sums = room;
    add_up(s, AT(3), AT(0), found, sums, sums + n);
    for (size_t c = 0; c < n; c++) {
        both[c] = of_weight[c] = sums[n + c] / sqrtf(found[n + c] + eps);
        both[n + c] = of_bias[c] = sums[c];
    }
}

FUNCTION(input_gradient) { /* x, statistics, eps, gradient, weight, all ranks' sums, divisor, result */
    const float *found = AT(1), *weight = AT(4), *sums = AT(5), eps = REAL(2), divisor = REAL(6);
    float *gain = room, *slope = gain + n, *offset = slope + n;
    for (size_t c = 0; c < n; c++) {
        float scale = 1 / sqrtf(found[n + c] + eps);
        gain[c] = weight ? weight[c] * scale : scale;
        slope[c] = -sums[c] / divisor * scale * gain[c];
        offset[c] = -sums[n + c] / divisor * gain[c];
    }
    combine(s, AT(7), AT(0), found, slope, offset, AT(3), gain);
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))call_##name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {METHOD(moments), METHOD(statistics), METHOD(normalise),
                                METHOD(gradient_sums), METHOD(input_gradient), {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_norm_kernels", NULL, 0, methods};

PyMODINIT_FUNC PyInit__norm_kernels(void) { return PyModuleDef_Init(&module); }
