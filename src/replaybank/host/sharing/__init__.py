"""One buffer for several processes: its memory, its lock, mending it after a kill, and handing it over.

Each process builds an engine of its own, over the same arrays. Nothing in those arrays is an address.
"""
