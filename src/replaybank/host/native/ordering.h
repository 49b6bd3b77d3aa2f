/* Keeping the order of accesses to memory that another process reads. Only Linux shares a buffer between processes,
 * so elsewhere there is nothing to keep. */
#ifndef REPLAYBANK_ORDERING_H
#define REPLAYBANK_ORDERING_H

#if defined(__GNUC__) || defined(__clang__)
#define rb_keep_order() __atomic_signal_fence(__ATOMIC_SEQ_CST)
#define rb_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#else
#define rb_keep_order() ((void)0)
#define rb_fence() ((void)0)
#endif

#endif
