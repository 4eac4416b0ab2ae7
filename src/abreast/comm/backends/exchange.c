/* The barrier and the sum of `shared.py`, which explains the arena, with the same bits.
 *
 * It reads each gradient once to scale it, copy it and look for NaN, and once more to add to it.
 * It must be built without fused multiply-add or fast math, which would change the rounding.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <semaphore.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum { SEMAPHORE = 128, HEADER = 64, FINGERPRINT = 38, COMPARED = 33, IS_BAD = 38 };
enum { FLAGGED = 1, NOT_FINITE_HERE = 2, NOT_FINITE = 4, DISAGREEMENT = 8, RAISED = -1 };
enum { CHUNK = 256 << 10, SLICED_FROM = 64 << 10, SPINS = 30000, POLL_NANOSECONDS = 50000000 };

typedef struct {
    int64_t turn, base, rank, size, spin, headers, slots, slot_bytes;
} Arena;

/* A call that runs without the GIL, and takes it back only to ask the watchdog. */
typedef struct {
    Arena *arena;
    PyObject *keep_waiting;
    PyThreadState *thread;
} Call;

static char *header_of(const Arena *a, int64_t rank) {
    return (char *)a->base + a->headers + ((a->turn & 1) * a->size + rank) * HEADER;
}

static char *slot_of(const Arena *a, int64_t rank) {
    int64_t place = a->turn >= 2 ? 1 - rank : rank; /* Only two ranks have turns 2 and 3. */
    return (char *)a->base + a->slots + ((a->turn & 1) * a->size + place) * a->slot_bytes;
}

#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define KERNEL __attribute__((target_clones("avx2", "default"))) static
#else
#define KERNEL static
#endif
#define EACH(clause) _Pragma(clause) for (size_t i = 0; i < n; i++)

/* x - x is 0 if x is finite, and NaN if not. `out` may be `a` or `b`. */
#define KERNELS(T)                                                               \
    KERNEL int scale_##T(T *out, const T *a, size_t n, T by) {                   \
        T seen = 0;                                                              \
        EACH("omp simd simdlen(32) reduction(+:seen)") {                         \
            seen += a[i] - a[i];                                                 \
            out[i] = a[i] * by;                                                  \
        }                                                                        \
        return seen != 0;                                                        \
    }                                                                            \
    KERNEL void add_##T(T *out, const T *a, T by, const T *b, size_t n) {        \
        EACH("omp simd simdlen(32)") out[i] = a[i] * by + b[i];                  \
    }
KERNELS(float)
KERNELS(double)

/* Fill `out` with `a * by`, and return whether `a` holds a NaN or inf. */
static int scale(void *out, const void *a, size_t bytes, int item, double by) {
    return item == 4 ? scale_float(out, a, bytes / 4, by) : scale_double(out, a, bytes / 8, by);
}

/* Fill `out` with `a * by + b`, rounded twice. */
static void add(void *out, const void *a, double by, const void *b, size_t bytes, int item) {
    item == 4 ? add_float(out, a, by, b, bytes / 4) : add_double(out, a, by, b, bytes / 8);
}

/* Add up, in rank order, the bytes of all slots from `start` on. */
static void fold(const Arena *a, char *out, size_t start, size_t bytes, int item) {
    for (int64_t rank = 1; rank < a->size; rank++)
        add(out, rank > 1 ? out : slot_of(a, 0) + start, 1, slot_of(a, rank) + start, bytes, item);
}

/* The same, where this rank still has its own term. Reading back a slot that the other core reads
 * too is slow, and two terms can be added in either order, unless both are NaN. */
static void sum_slots(const Arena *a, char *out, const char *own, double by, size_t start,
                      size_t bytes, int item, int outcome) {
    if (a->size == 2 && !(outcome & NOT_FINITE))
        add(out, own, by, slot_of(a, 1 - a->rank) + start, bytes, item);
    else
        fold(a, out, start, bytes, item);
}

/* For `row_sparse.py`: mark each row of `n` times 8 bytes that is not all zero. */
KERNEL void mark_rows(char *marks, const uint64_t *rows, size_t count, size_t n) {
    for (size_t row = 0; row < count; row++, rows += n) {
        uint64_t seen = 0;
        EACH("omp simd reduction(|:seen)") seen |= rows[i];
        marks[row] |= seen != 0;
    }
}

/* Return 0, or RAISED if the watchdog or a signal handler ends the wait. */
static int barrier(Call *call) {
    const Arena *a = call->arena;
    sem_t *own = (sem_t *)(a->base + a->rank * SEMAPHORE);
    for (int64_t rank = 0; rank < a->size; rank++)
        if (rank != a->rank) sem_post((sem_t *)(a->base + rank * SEMAPHORE));
    for (int64_t missing = a->size - 1, spins = a->spin ? SPINS : 0; missing;) {
        if (!sem_trywait(own)) {
            missing--;
        } else if (spins) {
            spins--;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("isb");
#endif
        } else {
            struct timespec until;
            clock_gettime(CLOCK_REALTIME, &until);
            until.tv_nsec += POLL_NANOSECONDS;
            until.tv_sec += until.tv_nsec / 1000000000;
            until.tv_nsec %= 1000000000;
            if (!sem_timedwait(own, &until)) {
                missing--;
                continue;
            }
            PyEval_RestoreThread(call->thread);
            PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(call->keep_waiting);
            Py_XDECREF(result);
            call->thread = PyEval_SaveThread();
            if (!result) return RAISED;
        }
    }
    return 0;
}

static int sum(Call *call, const char *fingerprint, const char *source, char *target, size_t bytes,
               int item, double by) {
    Arena *a = call->arena;
    size_t most = a->slot_bytes < CHUNK ? a->slot_bytes : CHUNK, done = 0;
    int outcome = 0;
    do {
        size_t n = bytes - done < most ? bytes - done : most;
        a->turn = (a->turn + 1) % (a->size == 2 ? 4 : 2);
        char *slot = slot_of(a, a->rank), *header = header_of(a, a->rank), *out = target + done;
        if (scale(slot, source + done, n, item, by)) outcome |= NOT_FINITE_HERE;
        if (fingerprint) memcpy(memset(header, 0, HEADER), fingerprint, FINGERPRINT);
        header[IS_BAD] = outcome & NOT_FINITE_HERE ? 1 : 0;
        if (barrier(call)) return RAISED;
        for (int64_t rank = 0; rank < a->size; rank++) {
            const char *theirs = header_of(a, rank);
            if (fingerprint && memcmp(theirs, fingerprint, COMPARED)) return DISAGREEMENT;
            outcome |= (fingerprint && theirs[COMPARED] ? FLAGGED : 0) | (theirs[IS_BAD] ? NOT_FINITE : 0);
        }
        if (a->size == 2 || n < SLICED_FROM) {
            sum_slots(a, out, source + done, by, 0, n, item, outcome);
        } else {
            size_t start = n / 64 * a->rank / a->size * 64;
            size_t stop = a->rank + 1 == a->size ? n : n / 64 * (a->rank + 1) / a->size * 64;
            fold(a, slot_of(a, 0) + start, start, stop - start, item);
            if (barrier(call)) return RAISED;
            memcpy(out, slot_of(a, 0), n);
        }
        fingerprint = NULL;
        done += n;
    } while (done < bytes);
    return outcome;
}

/* Only abreast calls what follows, with addresses as whole numbers. */
#define AT(number) PyLong_AsVoidPtr(args[number])
#define WHOLE(number) PyLong_AsSize_t(args[number])
#define FUNCTION(name) static PyObject *name(PyObject *self, PyObject *const *args, Py_ssize_t count)

FUNCTION(call_wait) { /* arena, keep_waiting */
    Call call = {AT(0), args[1], NULL};
    call.thread = PyEval_SaveThread();
    int outcome = barrier(&call);
    PyEval_RestoreThread(call.thread);
    return outcome ? NULL : Py_NewRef(Py_None);
}

FUNCTION(call_sum) { /* arena, keep_waiting, fingerprint, source, target, bytes, item size, scale */
    Call call = {AT(0), args[1], NULL};
    const char *fingerprint = args[2] == Py_None ? NULL : PyBytes_AsString(args[2]);
    char *source = AT(3), *target = AT(4);
    size_t bytes = WHOLE(5), item = WHOLE(6);
    double by = PyFloat_AsDouble(args[7]);
    if (PyErr_Occurred()) return NULL;
    call.thread = PyEval_SaveThread();
    int outcome = sum(&call, fingerprint, source, target, bytes, item, by);
    PyEval_RestoreThread(call.thread);
    return outcome == RAISED ? NULL : PyLong_FromLong(outcome);
}

FUNCTION(call_copy_scaled) { /* slot, source, bytes, item size, scale; returns whether not finite */
    double by = PyFloat_AsDouble(args[4]);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(scale(AT(0), AT(1), WHOLE(2), WHOLE(3), by));
}

FUNCTION(call_add_slots) { /* arena, own term, start, bytes, item size, scale, outcome */
    sum_slots(AT(0), AT(1), AT(1), PyFloat_AsDouble(args[5]), WHOLE(2), WHOLE(3), WHOLE(4), WHOLE(6));
    return Py_NewRef(Py_None);
}

FUNCTION(call_mark_rows) { /* marks, rows, how many, words in each */
    mark_rows(AT(0), AT(1), WHOLE(2), WHOLE(3));
    return Py_NewRef(Py_None);
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))call_##name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {METHOD(wait), METHOD(sum), METHOD(copy_scaled), METHOD(add_slots),
                                METHOD(mark_rows), {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_exchange", NULL, 0, methods};

PyMODINIT_FUNC PyInit__exchange(void) { return PyModuleDef_Init(&module); }
