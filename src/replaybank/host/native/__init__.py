"""Compiled helpers that know nothing of replay: bytes, NumPy arrays and trees of them."""
