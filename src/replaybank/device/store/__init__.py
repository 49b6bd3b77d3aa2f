"""The store: rings of rows and frames, write positions and ids. `format` describes its arrays."""
