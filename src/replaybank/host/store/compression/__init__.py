"""`compress=`: frames that are kept compressed outside the rows. `frame_log.pyx` explains how."""
