"""One real cluster of two nodes for all these tests. Run them as `scripts/loopback-only pytest tests/distributed`."""

import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    interfaces = [name for _, name in socket.if_nameindex()]
    # Some kernels put tunnel devices, all down, into every namespace. So the routes decide.
    routes = Path("/proc/net/route").read_text().splitlines()[1:] if sys.platform == "linux" else ["unknown"]
    addresses = Path("/proc/net/if_inet6")
    routes += addresses.read_text().splitlines() if addresses.exists() else []
    tunnels = ("tunl", "sit", "gre", "erspan", "ip6", "ip_vti")
    outside = [name for name in interfaces if name != "lo" and not name.startswith(tunnels)]
    if outside or any("lo" not in line.split() for line in routes):
        pytest.fail(
            f"Ray starts only where loopback is the one interface, and here are {interfaces}. "
            "Run: scripts/loopback-only .venv/bin/pytest tests/distributed",
            pytrace=False,
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # By default Ray lowers its workers' priority so far that a busy machine starves them.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112


@pytest.fixture(scope="session")
def cluster(only_loopback):
    import ray
    from ray.cluster_utils import Cluster

    # Workers import the tests' helpers.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    # In the usual folder, other programs would take this cluster for one to join.
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["RAY_TMPDIR"] = folder.name
    node = {"num_cpus": 2, "object_store_memory": 200 << 20}
    # With a token, the cluster would leave a file in the user's home.
    cluster = Cluster(enable_token_auth=False)
    try:
        cluster.add_node(**node, resources={"first": 100}, include_dashboard=False)
        cluster.add_node(**node, resources={"second": 100})
        ray.init(address=cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
        folder.cleanup()


@pytest.fixture
def local_ray(monkeypatch):
    """Run actors in this process, for tests that make hundreds of services or never need a second process."""
    from support.local_ray import LocalRay

    local = LocalRay(monkeypatch)
    yield local
    local.kill_all()


@pytest.fixture
def serve(cluster):
    """Make services whose shards lie on the two nodes in turn, and stop them after the test."""
    from replaybank.distributed import ReplayService

    made = []

    def serve(*args, shards=1, **options):
        nodes = [{"resources": {("second", "first")[shard % 2]: 1}} for shard in range(shards)]
        options = {"shard_options": nodes, "timeout": 120, "seed": 0, **options}
        made.append(ReplayService(*args, shards=shards, **options))
        return made[-1]

    yield serve
    for service in made:
        service._actors.stop()
