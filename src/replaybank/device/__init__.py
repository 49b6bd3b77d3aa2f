"""The engine of `replaybank.jax` and `replaybank.torch`: buffers of fixed shapes, written once over a `Backend`.

`store` keeps the steps, `samplers` choose which to draw, and `views` read what lies around them. `calls` joins the
three into what a buffer's methods do. Nothing here imports JAX or PyTorch.

Both compilers trace this code, so it keeps to three rules:

- No shape depends on data, and no Python `if` looks at an array's values. Ask the backend instead.
- What a write or a read calls is plain Python over the backend: no NumPy, no optree and no caches.
- PyTorch runs each operation as it comes, at a few microseconds apiece, and drops none that is unused. So read only
  what is needed, and keep what is known beforehand in Python values.
"""
