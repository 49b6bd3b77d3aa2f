"""Keeping the order of accesses to memory that another process reads."""


cdef extern from "ordering.h" nogil:
    # Stops the compiler from moving an access across it. That is enough for a process that looks after this one died.
    void keep_order "rb_keep_order" () noexcept
    # Stops the processor too, for a process that looks meanwhile.
    void fence "rb_fence" () noexcept
