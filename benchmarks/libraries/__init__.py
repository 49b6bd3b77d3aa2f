"""One module per library, each turning the same data into contenders.

A module imports its library, so rows import these modules only when they are built.
"""
