"""One buffer for several processes: its memory, its lock, and mending it after a kill. `joining` hands it over.

Each process builds an engine of its own, over the same arrays. Nothing in those arrays is an address.
"""
