"""What shards ask of Ray's scheduler."""

import numpy as np
import pytest
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from support.services import PATIENCE, link

import replaybank as rb
from replaybank.distributed import ReplayService, launch, placement

HEAD = {"node:__internal_head__": 1}
MEGABYTES_10 = {"kind": rb.ItemBuffer, "capacity": 10_000, "example": np.zeros(1000, np.uint8)}


def asked(local_ray, name, **arguments):
    ReplayService(**MEGABYTES_10, **arguments)
    return [actor.options.get(name) for actor in local_ray.actors if actor.instance]


@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Prioritized()])
@pytest.mark.parametrize("frame_stack", [1, 4])
def test_reserved_memory_covers_a_full_buffer_and_not_much_more(local_ray, sampler, frame_stack):
    frames = np.random.default_rng(0).integers(256, size=(4004, 100), dtype=np.uint8)
    stacks = frames[np.arange(4001)[:, None] + np.arange(4)]
    example = link(0)._replace(obs=stacks[0], next_obs=stacks[0])
    service = ReplayService(rb.ReplayBuffer, 4000, example=example, sampler=sampler, frame_stack=frame_stack)
    t = np.arange(4000)
    service.extend(rb.Step(stacks[:-1], t, np.ones(4000), stacks[1:], t % 200 == 199))
    service.flush()
    assert service.nbytes <= local_ray.actors[0].options["memory"] <= 1.5 * service.nbytes


def test_shards_that_find_no_room_warn_and_start(local_ray):
    local_ray.resources = {"a": {"memory": 4e6}, "b": {"memory": 3e6}, "c": {"memory": 1e6}}
    with pytest.warns(UserWarning, match="Shard 2, 3: expected a Ray node with 2,500,000 bytes"):
        assert asked(local_ray, "memory", writers=4, shards=4) == [2_500_000, 2_500_000, None, None]


def test_memory_that_others_hold_is_not_counted_on(local_ray, monkeypatch):
    monkeypatch.setattr(ray, "available_resources", lambda: {"memory": 1e6})
    monkeypatch.setattr(placement, "_RELEASE_SECONDS", 0)
    with pytest.warns(UserWarning, match="without reserving"):
        assert asked(local_ray, "memory") == [None]


@pytest.mark.parametrize(
    "options",
    [
        {"resources": {"disk": 1}},
        {"scheduling_strategy": NodeAffinitySchedulingStrategy("a" * 56, soft=False)},
    ],
)
def test_only_the_nodes_that_the_options_allow_count(local_ray, options):
    local_ray.resources = {"a" * 56: {"memory": 1e6, "disk": 1}, "large": {"memory": 1e9}}
    with pytest.warns(UserWarning, match="without reserving"):
        assert asked(local_ray, "memory", shard_options=options) == [None]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "memory"),
    [
        ({"memory": 1e12}, 1e12),
        ({"memory": 0}, 0),
        ({"scheduling_strategy": PlacementGroupSchedulingStrategy(PlacementGroup.empty())}, None),
    ],
)
def test_memory_is_left_to_a_user_who_gives_it_or_a_placement_group(local_ray, options, memory):
    assert asked(local_ray, "memory", shard_options=options) == [memory]


@pytest.mark.parametrize(
    ("head", "others", "options", "selector"),
    [
        ({}, ["worker"], {}, {"ray.io/node-id": "!head"}),
        ({"CPU": 4}, ["worker"], {}, None),
        ({}, [], {}, None),
        ({"disk": 1}, ["worker"], {"resources": {"disk": 1}}, None),
        ({}, ["worker"], {"label_selector": {"zone": "a"}}, {"zone": "a"}),
    ],
)
def test_shards_keep_off_a_head_without_cpus_if_they_can(local_ray, head, others, options, selector):
    local_ray.resources = {node: {"CPU": 4, "memory": 1e9} for node in others}
    local_ray.resources["head"] = {"memory": 1e9, **HEAD, **head}
    assert asked(local_ray, "label_selector", shard_options=options) == [selector]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow_out_of_order_execution": True}, "no allow_out_of_order_execution"),
        ([{}, {"max_task_retries": 3}], "no max_task_retries"),
        ({"concurrency_groups": {"io": 2}}, "no concurrency_groups"),
        ({"name": "replay", "get_if_exists": True}, "a different name for each shard"),
    ],
)
def test_options_that_would_mix_up_calls_are_refused(local_ray, options, message):
    with pytest.raises(ValueError, match=message):
        ReplayService(**MEGABYTES_10, writers=2, shards=2, shard_options=options)
    assert not local_ray.actors


def test_ray_reserves_the_memory_away_from_a_head_without_cpus(serve, monkeypatch):
    nodes = ray.nodes()
    (head,) = (node for node in nodes if HEAD.keys() <= node["Resources"].keys())
    del head["Resources"]["CPU"]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    service = serve(**MEGABYTES_10, writers=2, shards=2, shard_options=None)

    for shard in service._shards:
        context = shard.actor.__ray_call__.remote(
            lambda _: (
                ray.get_runtime_context().get_node_id(),
                ray.get_runtime_context().get_assigned_resources(),
            )
        )
        node, resources = ray.get(context, timeout=PATIENCE)
        assert node != head["NodeID"] and resources == {"memory": 5_000_000}


def test_shard_left_waiting_for_memory_starts_without(serve, monkeypatch):
    # As if another job had taken the memory just after it was counted.
    monkeypatch.setattr(launch, "place_shards", lambda *_: [{"memory": 1 << 45}])
    monkeypatch.setattr(launch, "_RESERVE_SECONDS", 1)
    with pytest.warns(UserWarning, match="without reserving"):
        service = serve(rb.ItemBuffer, 10, example=0, shard_options={"name": "replay"})
    service.add(7)
    assert service.contents().tolist() == [7]
