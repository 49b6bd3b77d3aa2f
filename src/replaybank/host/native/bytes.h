/* The copies of bytes.pxd. They are C because they need a macro.
 *
 * Most fields are a few dozen bytes, for which a call of memcpy costs more than the copy. A memcpy of a constant size
 * compiles to plain moves instead. Such moves from the start, and one that ends at the end, cover any size.
 */
#ifndef REPLAYBANK_BYTES_H
#define REPLAYBANK_BYTES_H

#include <stdint.h>
#include <string.h>

/* Prefetches go to the second-level cache, which can wait for far more lines at once than the first. On an AMD EPYC a
 * sample of 256 rows takes over twice as long with the default hint, which names the first. */
#if defined(__GNUC__) || defined(__clang__)
static inline void rb_prefetch(const void *address) {
    __builtin_prefetch(address, 0, 2);
    __asm__ volatile(""); /* GCC takes a function that only prefetches for one without effect, and drops its calls. */
}
#elif defined(_MSC_VER) && (defined(_M_X64) || defined(_M_IX86))
#include <xmmintrin.h>
#define rb_prefetch(address) _mm_prefetch((const char *)(address), _MM_HINT_T1)
#else
#define rb_prefetch(address) ((void)(address))
#endif

/* A run of more bytes than this is not prefetched all at once, but while it is copied. */
#define RB_LONG_RUN 768

/* The bytes may lie outside any array, so their addresses are computed as integers. */
static inline void rb_prefetch_past(const void *address, Py_ssize_t distance, Py_ssize_t size) {
    uintptr_t start = (uintptr_t)address + distance;
    rb_prefetch((const void *)start);
    for (Py_ssize_t at = 64; at < size && size <= RB_LONG_RUN; at += 64) rb_prefetch((const void *)(start + at));
}

static inline void rb_prefetch_range(const uint8_t *start, Py_ssize_t size) {
    const uint8_t *last = start + size - 1;
    for (; start < last; start += 64) rb_prefetch(start);
    rb_prefetch(last);
}

static inline void rb_copy_lines(uint8_t *to, const uint8_t *from, Py_ssize_t size) {
    for (Py_ssize_t at = 0; at < size - 64; at += 64) memcpy(to + at, from + at, 64);
    memcpy(to + size - 64, from + size - 64, 64);
}

#define RB_BOTH_ENDS(first, last) memcpy(to, from, first), memcpy(to + size - last, from + size - last, last)

/* Runs `count` copies of `size` bytes, from SOURCE to TARGET, which are expressions of `i`. The way to copy is chosen
 * once, outside the loop. */
#define RB_EACH(TARGET, SOURCE, COPY)        \
    for (Py_ssize_t i = 0; i < count; i++) { \
        uint8_t *to = TARGET;                \
        const uint8_t *from = SOURCE;        \
        COPY;                                \
    }
#define RB_COPY_EACH(TARGET, SOURCE)                                                        \
    if (size > 80) RB_EACH(TARGET, SOURCE, rb_copy_lines(to, from, size))                   \
    else if (size > 64) RB_EACH(TARGET, SOURCE, RB_BOTH_ENDS(64, 16))                       \
    else if (size > 32) RB_EACH(TARGET, SOURCE, RB_BOTH_ENDS(32, 32))                       \
    else if (size > 16) RB_EACH(TARGET, SOURCE, RB_BOTH_ENDS(16, 16))                       \
    else if (size >= 8) RB_EACH(TARGET, SOURCE, RB_BOTH_ENDS(8, 8))                         \
    else if (size >= 4) RB_EACH(TARGET, SOURCE, RB_BOTH_ENDS(4, 4))                         \
    else if (size >= 2) RB_EACH(TARGET, SOURCE, RB_BOTH_ENDS(2, 2))                         \
    else if (size == 1) RB_EACH(TARGET, SOURCE, *to = *from)

static inline void rb_copy(uint8_t *target, const uint8_t *source, Py_ssize_t size) {
    const Py_ssize_t count = 1;
    if (size > RB_LONG_RUN) memcpy(target, source, size);
    else RB_COPY_EACH(target, source)
}

static inline void rb_copy_strided(
    uint8_t *target, Py_ssize_t to_next, const uint8_t *source, Py_ssize_t from_next, Py_ssize_t size, Py_ssize_t count
) {
    RB_COPY_EACH(target + i * to_next, source + i * from_next)
}

/* The processor prefetches a long run by itself, but starts anew at every page. Asking for the lines a page ahead,
 * and at the end for those of the `next` run, takes about a sixth off a gather of images. */
static inline void rb_copy_before(uint8_t *to, const uint8_t *from, Py_ssize_t size, const uint8_t *next) {
    Py_ssize_t at, ahead = size < 4096 ? size : 4096;
    for (at = 0; at + 64 <= size; at += 64) {
        rb_prefetch(at + ahead < size ? from + at + ahead : next + (at + ahead - size));
        memcpy(to + at, from + at, 64);
    }
    rb_copy(to + at, from + at, size - at);
}

static inline void rb_gather(uint8_t *target, uint8_t **sources, Py_ssize_t offset, Py_ssize_t size, Py_ssize_t count) {
    if (size > RB_LONG_RUN) {
        for (Py_ssize_t i = 0; i < count; i++)
            rb_copy_before(target + i * size, sources[i] + offset, size, sources[i + (i + 1 < count)] + offset);
    } else {
        RB_COPY_EACH(target + i * size, sources[i] + offset)
    }
}

/* Also asks for the entries that the next call will copy: a write of many envs otherwise waits for its own arrays. */
static inline void rb_scatter(
    uint8_t **targets, Py_ssize_t offset, const uint8_t *source, const Py_ssize_t *entries, Py_ssize_t stride,
    Py_ssize_t size, Py_ssize_t count
) {
    RB_COPY_EACH(
        targets[i] + offset,
        (rb_prefetch_past(source, (entries[i] + count) * stride, size), source + entries[i] * stride)
    )
}

#endif
