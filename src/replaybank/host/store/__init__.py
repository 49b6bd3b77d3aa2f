"""The store: a ring of rows for each env, the frames that steps share, write positions and ids."""
