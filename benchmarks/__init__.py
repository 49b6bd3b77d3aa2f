"""replaybank against its peers, side by side in one process. Run `python -m benchmarks`."""
