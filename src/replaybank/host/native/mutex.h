/* A recursive mutex in shared memory, which Linux frees when its holder dies. Elsewhere it only compiles. */
#ifndef REPLAYBANK_MUTEX_H
#define REPLAYBANK_MUTEX_H

enum { RB_BUSY, RB_TAKEN, RB_INHERITED /* Taken, from a holder that died. */ };

#if defined(__linux__)
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef union {
    pthread_mutex_t mutex;
    char cache_line[64];
} rb_mutex;

static inline int rb_mutex_init(rb_mutex *self) {
    pthread_mutexattr_t options;
    return pthread_mutexattr_init(&options) || pthread_mutexattr_setpshared(&options, PTHREAD_PROCESS_SHARED) ||
           pthread_mutexattr_setrobust(&options, PTHREAD_MUTEX_ROBUST) ||
           pthread_mutexattr_settype(&options, PTHREAD_MUTEX_RECURSIVE) || pthread_mutex_init(&self->mutex, &options);
}

static inline int rb_outcome(rb_mutex *self, int error) {
    if (error != EOWNERDEAD) return error ? RB_BUSY : RB_TAKEN;
    pthread_mutex_consistent(&self->mutex);
    return RB_INHERITED;
}

static inline int rb_mutex_try(rb_mutex *self) { return rb_outcome(self, pthread_mutex_trylock(&self->mutex)); }

static inline long long rb_microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

#define rb_now() rb_microseconds(CLOCK_MONOTONIC)

/* Between tries this offers its core, which the holder may be waiting for. */
static inline int rb_mutex_spin(rb_mutex *self, int microseconds) {
    long long end = rb_now() + microseconds;
    int outcome;
    do {
        sched_yield();
        outcome = rb_mutex_try(self);
    } while (outcome == RB_BUSY && rb_now() < end);
    return outcome;
}

static inline int rb_mutex_sleep(rb_mutex *self, int microseconds) {
    long long end = rb_microseconds(CLOCK_REALTIME) + microseconds;
    struct timespec deadline = {end / 1000000, end % 1000000 * 1000};
    return rb_outcome(self, pthread_mutex_timedlock(&self->mutex, &deadline));
}

static inline void rb_mutex_release(rb_mutex *self) { pthread_mutex_unlock(&self->mutex); }
#else
typedef int rb_mutex;
#define rb_mutex_init(self) 1
#define rb_mutex_try(self) RB_BUSY
#define rb_now() 0
#define rb_mutex_spin(self, microseconds) RB_BUSY
#define rb_mutex_sleep(self, microseconds) RB_BUSY
#define rb_mutex_release(self) ((void)0)
#endif

#endif
