"""The methods that the host and PyTorch share: their docstrings, the checks of their arguments, and their routing."""
