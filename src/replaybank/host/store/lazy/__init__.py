"""Frames that stay in a dataset's own files until a read asks for them."""
