"""What the returned records can do, and which frameworks know them."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils import _pytree as torch_trees
from torch.utils.data._utils.pin_memory import pin_memory

import replaybank as rb
from replaybank.core.mixture import MixedBatch, MixedTransitions, MixedWindows

KINDS = [rb.Batch, rb.Transitions, rb.Windows, rb.Rollout, MixedBatch, MixedTransitions, MixedWindows]


@pytest.fixture(params=KINDS)
def record(request):
    """A record whose field number i holds i. The first is a dict, and extras are None."""
    names = [field.name for field in dataclasses.fields(request.param)]
    values = {name: None if name == "extras" else torch.tensor([i]) for i, name in enumerate(names)}
    return request.param(**{**values, names[0]: {"x": torch.tensor([0])}})


def numbers(record):
    values = (getattr(record, field.name) for field in dataclasses.fields(record))
    return [int(v["x"] if isinstance(v, dict) else v) for v in values if v is not None]


def test_replace_makes_a_new_record_and_refuses_unknown_fields(record):
    before, changed = record.mask, record.replace(mask="new")
    assert type(changed) is type(record) and changed.mask == "new" and record.mask is before
    assert numbers(changed.replace(mask=before)) == numbers(record)
    assert not hasattr(changed, "__dict__")
    with pytest.raises(TypeError, match=rf"fields of {type(record).__name__} .*mask.*got 'masks'"):
        record.replace(masks=1)


@pytest.mark.parametrize("apply", [lambda f, record: record.map(f), torch_trees.tree_map])
def test_map_and_pytorch_reach_every_array_and_skip_absent_extras(record, apply):
    mapped = apply(lambda leaf: leaf + 100, record)
    assert type(mapped) is type(record)
    assert numbers(mapped) == [number + 100 for number in numbers(record)]


def test_pytorch_names_the_fields_and_can_save_the_structure(record):
    pairs, structure = torch_trees.tree_flatten_with_path(record)
    assert ".mask" in [torch_trees.keystr(path) for path, _ in pairs]
    assert torch_trees.treespec_loads(torch_trees.treespec_dumps(structure)) == structure


def test_a_data_loader_pins_the_cpu_tensors_of_a_record(record, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 100)
    assert numbers(pin_memory(record)) == [number + 100 for number in numbers(record)]
    for other in (np.ones(1), torch.ones(1, device="meta")):
        assert record.replace(mask=other).pin_memory().mask is other


def test_a_sampled_batch_has_these_methods(runtime):
    buffer = runtime.ItemBuffer(4, example={"x": 0})
    buffer.add({"x": 7})
    assert buffer.sample(3).map(lambda leaf: leaf[:2]).replace(ids=None).data["x"].tolist() == [7, 7]


LATE_IMPORTS = """
import sys
import replaybank as rb
from replaybank.core import records

assert "torch" not in sys.modules and "jax" not in sys.modules
import torch

batch = rb.Batch(torch.ones(2), torch.ones(2), torch.ones(2), torch.ones(2))
assert len(torch.utils._pytree.tree_leaves(batch)) == 4 and records.unregistered == ["jax"]
import jax

compiled = torch.compile(lambda b: b.replace(data=b.data + 1), fullgraph=True, backend="eager")
assert compiled(batch).data.tolist() == [2, 2]
assert len(jax.tree.leaves(batch.replace())) == 4 and records.unregistered == []
"""


def test_frameworks_imported_later_know_the_records_and_a_compiled_function_can_make_one():
    subprocess.run([sys.executable, "-c", LATE_IMPORTS], check=True, timeout=300)


def test_compiled_function_that_makes_a_record_is_not_compiled_again_after_an_import(monkeypatch):
    import torch
    from torch._dynamo.testing import CompileCounter

    from replaybank.core import records

    records.register_with_frameworks()
    monkeypatch.setattr(records, "unregistered", ["a framework that is never loaded"])
    counter = CompileCounter()
    make = torch.compile(lambda x: rb.Batch(x + 1, x, x, x), fullgraph=True, backend=counter)
    make(torch.zeros(2))
    monkeypatch.setitem(sys.modules, "imported_later", sys)
    assert (make(torch.zeros(2)).data.tolist(), counter.frame_count) == ([1, 1], 1)
