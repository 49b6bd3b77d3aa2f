"""Adapters for other libraries. Each module needs the extra of its name, but `lerobot` needs `torch` and `video`."""
