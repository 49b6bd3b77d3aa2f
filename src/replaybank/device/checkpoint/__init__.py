"""Turning a store into the blocks of a checkpoint, and back.

A runtime gives this code its store as a function: `read(function, *arrays)` returns `function(store, *arrays)` as
NumPy arrays, and `write(function, *arrays)` lets `function` change the store. The arrays are trees of NumPy arrays.
"""
