"""A service with `compress=` keeps its shards and its folder small, and gives out the same data."""

import numpy as np
import pytest
from support import assert_same

import replaybank as rb
from replaybank.distributed import ReplayService

pytestmark = [pytest.mark.usefixtures("local_ray"), pytest.mark.filterwarnings("error")]


def rows(numbers):
    return {"n": np.int32(numbers), "pixels": np.uint8(np.arange(4096) == np.int32(numbers)[..., None])}


def start(capacity=2000, **options):
    return ReplayService(rb.ItemBuffer, capacity, example=rows(0), save_every=None, **options)


def test_shards_and_their_folder_are_small_and_may_resume_with_another_option(tmp_path):
    for turn, compress in enumerate([True, False, ["pixels"]]):
        with start(compress=compress, folder=tmp_path) as service:
            assert len(service) == 300 * turn
            service.extend(rows(range(300 * turn, 300 * turn + 300)))
            service.flush(durable=True)
            batch = service.sample(64).data
            assert_same(batch, rows(batch["n"]))
            assert (service.nbytes < 2000 * 4096 / 4) == bool(compress)
        on_disk = sum(path.stat().st_size for path in tmp_path.rglob("steps-*"))
        assert (on_disk < 300 * 4096 / 10) == bool(compress)
    assert_same(rb.load(tmp_path / "shard-0/buffer").contents(), rows(range(900)))


def test_compressed_fields_reserve_no_memory(local_ray):
    with start(10_000, compress=True):
        assert 10_000 * 4 < local_ray.actors[0].options["memory"] < 10_000 * 100


def test_a_bad_path_is_refused_by_the_constructor():
    with pytest.raises(ValueError, match=r"compress.*pixles"):
        start(compress=["pixles"])
