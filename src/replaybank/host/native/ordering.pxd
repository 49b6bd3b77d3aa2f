"""Keeping the order of accesses to memory that another process reads. Only Linux shares a buffer between processes."""


cdef extern from * nogil:
    """
    #if defined(__GNUC__) || defined(__clang__)
    #define rb_keep_order() __atomic_signal_fence(__ATOMIC_SEQ_CST)
    #define rb_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
    #else
    #define rb_keep_order() ((void)0)
    #define rb_fence() ((void)0)
    #endif
    """
    # Stops the compiler from moving an access across it. That is enough for a process that looks after this one died.
    void keep_order "rb_keep_order" () noexcept
    # Stops the processor too, for a process that looks meanwhile.
    void fence "rb_fence" () noexcept
