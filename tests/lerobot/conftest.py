"""These tests need LeRobot, which `make test-lerobot` provides."""

from importlib.metadata import distributions

collect_ignore_glob = [] if any(distributions(name="lerobot")) else ["test_*.py"]
