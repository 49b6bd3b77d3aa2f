"""Bad input raises where it was given, and harms nothing."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import replaybank as rb
from replaybank.distributed import RateLimiter, ReplayService


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kind": rb.ItemBuffer(5)}, TypeError, "kind: expected the class"),
        ({"kind": rb.RolloutBuffer}, TypeError, "kind: expected the class"),
        ({"kind": rb.ReplayBuffer}, TypeError, "expected a replaybank.Step"),
        ({"example": None}, TypeError, "example: expected"),
        ({"capacity": 0}, ValueError, "capacity: expected"),
        ({"shards": 2}, ValueError, "at most writers=1"),
        ({"writers": 0}, ValueError, "writers: expected"),
        ({"frame_stack": 4}, ValueError, "only with ReplayBuffer"),
        ({"limiter": 3}, TypeError, "limiter: expected"),
        ({"limiter": RateLimiter(11)}, ValueError, "min_size: expected at most the capacity"),
        ({"timeout": 0}, ValueError, "timeout: expected"),
        ({"prefetch": -1}, ValueError, "prefetch: expected"),
        ({"folder": "s3://bucket"}, ValueError, "local folder"),
        ({"shard_options": [{}, {}]}, ValueError, "one for each of 1"),
        ({"shard_options": {"max_concurrency": 2}}, ValueError, "no max_concurrency"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(options, error, message):
    with pytest.raises(error, match=message):
        ReplayService(**{"kind": rb.ItemBuffer, "capacity": 10, "example": 0, **options})


@pytest.mark.parametrize("arguments", [(0,), (1, 2.0), (1, None, 5), (1, 0, 5), (1, 2, -1), (1, np.nan, 5)])
def test_bad_limiter_is_refused(arguments):
    with pytest.raises(ValueError, match="expected"):
        RateLimiter(*arguments)


def test_bad_calls_raise_in_the_caller_and_change_nothing(serve):
    item = {"x": np.zeros(3, np.uint8)}
    service = serve(rb.ItemBuffer, 10, example=item, writers=2, sampler=rb.Prioritized())
    writer = service.writer(1)
    writer.add({"x": [1, 2, 3]})
    ids = writer.ids()

    for call, error, message in [
        (lambda: writer.add({"x": np.zeros(4, np.uint8)}), ValueError, r"item\['x'\]: expected uint8\[3\]"),
        (lambda: writer.add({"x": [1, 2, 300]}), ValueError, "got 300"),
        (lambda: writer.add({"x": np.zeros(3)}), TypeError, "expected uint8, got float64"),
        (lambda: writer.add({"y": item["x"]}), ValueError, "expected the keys"),
        (lambda: writer.extend(item), ValueError, "expected uint8"),
        (lambda: writer.add(item, priority=np.nan), ValueError, "finite"),
        (lambda: writer.add(item, done=True), TypeError, "SequenceBuffer"),
        (writer.cut, TypeError, "got one of ItemBuffer"),
        (lambda: service.add(item), ValueError, r"service.writer\(number\)"),
        (lambda: service.writer(2), ValueError, "from 0 to 1"),
        (lambda: service.sample(0), ValueError, "batch_size"),
        (lambda: service.sample(1, gamma=0.9), TypeError, "gamma"),
        (lambda: service.sample(1, beta=2), ValueError, "beta"),
        (lambda: service.update_priorities(ids, [-1]), ValueError, "finite"),
        (lambda: service.update_priorities(ids, [1, 2]), ValueError, "one for each id"),
        (lambda: service.update(ids, {"x": [[1, 2]]}), ValueError, "expected uint8"),
        (lambda: service.get(ids[:, :2]), ValueError, r"int32\[..., 3\]"),
        (lambda: service.get([ids, ids[:0]]), ValueError, "ids: .* varying size"),
        (lambda: service.get(np.zeros((1, 3), np.int32)), ValueError, "gave out"),
        (lambda: service.get(ids + np.int32([5, 0, 0])), ValueError, "gave out"),
        (service.save, ValueError, "folder="),
        (lambda: writer.flush(durable=True), ValueError, "folder="),
    ]:
        with pytest.raises(error, match=message):
            call()

    writer.add({"x": [4, 5, 6]})
    assert writer.contents()["x"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert service.priorities(service.ids()).tolist() == [1, 1]

    dropped = service.writer(0)
    dropped.add(item)
    dropped._sender._due = np.inf
    dropped.add(item)
    with pytest.warns(RuntimeWarning, match="1 steps unsent"):
        del dropped
        gc.collect()
    assert len(service) == 4  # The dropped writer sent its last step.


def test_folder_with_other_files_is_refused_and_left_alone(serve, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"got 'notes\.txt' in it"):
        serve(rb.ItemBuffer, 10, example=0, folder=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_missing_ray_names_the_extra():
    script = "import sys; sys.modules['ray'] = None; import replaybank.distributed"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs the 'ray' extra" in result.stderr
