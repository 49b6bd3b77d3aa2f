"""Buffers on four devices. JAX fixes its devices when it starts, so these tests run in a process of their own."""

import functools
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import replaybank as rb
import replaybank.jax as rbx
from replaybank.cli import main
from replaybank.jax import sharding

FOUR_DEVICES = "--xla_force_host_platform_device_count=4"
SPLIT, SAME = PartitionSpec("device"), PartitionSpec()
BOUNDARIES = ("cross", "within", "pad", "align_end")
SAMPLERS = {
    "uniform": rb.Uniform(),
    "prioritized": rb.Prioritized(alpha=0.8, beta=0.6, eps=0),
    "recent": rb.Recent(newest=10, half_life=4),
}
ENVS, TIME, CAPACITY = 2, 10, 16


def test_on_four_devices():
    flags = f"{os.environ.get('XLA_FLAGS', '')} {FOUR_DEVICES}"
    settings = {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestFourDevices"]
    result = subprocess.run(command, env=inherited | settings, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


NUMBERED = rbx.ItemBuffer(4, sampler=rb.Prioritized())


def numbered_states(*shape):
    """Buffers along leading axes. The nth holds the items n and -n, with priorities n + 1 and 1."""

    def fill(n):
        state = NUMBERED.add(NUMBERED.init(np.float32(0)), n, priority=n + 1)
        return NUMBERED.add(state, -n, priority=1.0)

    states = jax.vmap(fill)(np.arange(np.prod(shape), dtype=np.float32))
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), states)


def assert_numbered(loaded, shape):
    buffer, states = loaded
    assert buffer == NUMBERED
    assert {leaf.shape[: len(shape)] for leaf in jax.tree.leaves(states)} == {shape}
    for n, index in enumerate(np.ndindex(shape)):
        state = shard(states, index)
        assert buffer.contents(state).tolist() == [n, -n]
        assert buffer.priorities(state, buffer.ids(state)).tolist() == [n + 1, 1]


@pytest.mark.parametrize("shape", [(3,), (1, 3), (2, 1, 2)])
def test_seeds_on_one_device_load_back_in_one_call(shape, tmp_path):
    sharding.save(NUMBERED, numbered_states(*shape), tmp_path)
    assert_numbered(sharding.load(tmp_path), shape)
    assert_numbered(sharding.load(tmp_path, mesh(1)), shape)


def test_seeds_under_a_pointer_of_version_1_load_back_in_one_call(tmp_path):
    sharding.save(NUMBERED, numbered_states(3), tmp_path)
    pointer = tmp_path / "replaybank-shards.json"
    document = json.loads(pointer.read_text())
    pointer.write_text(
        json.dumps({key: document[key] for key in ("format", "save", "shards")} | {"version": 1})
    )
    assert_numbered(sharding.load(tmp_path, mesh(1)), (3,))


def mesh(count=4):
    return Mesh(jax.devices()[:count], ("device",))


def by_shard_map(function):
    """Map `function(state, data, key)` over devices. The key is the same on all."""

    def on_device(state, data, key):
        return sharding.stacked(function(sharding.local(state), sharding.local(data), key))

    specs = (SPLIT, SPLIT, SAME)
    return jax.jit(jax.shard_map(on_device, mesh=mesh(), in_specs=specs, out_specs=SPLIT, check_vma=True))


def by_pmap(function):
    return jax.pmap(function, "device", in_axes=(0, 0, None))


def shard(tree, number):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[number], tree)


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5)


def stream():
    """`[device, time, env]` writes. Each number names its step. Shards are unequal, and the last is empty."""
    number = np.arange(4 * ENVS * TIME, dtype=np.int32).reshape(4, ENVS, TIME).swapaxes(1, 2)
    lengths = np.array([[10, 7], [4, 0], [5, 9], [0, 0]])
    return {
        "number": number,
        "mask": np.arange(TIME)[:, None] < lengths[:, None],
        "done": number % 7 == 5,
        "priority": ((1 + number % 5) * np.array([1, 20, 0.3, 1])[:, None, None]).astype(np.float32),
    }


def entry(kind, number, done):
    if kind != "ReplayBuffer":
        return {"x": number}

    def obs(x):
        return {"achieved_goal": x, "desired_goal": x * 0 - 1}

    return rb.Step(obs(number), number, number * np.float32(0.5), obs(number + 1), done, False, {"x": number})


def example(kind):
    return entry(kind, np.int32(0), False)


def arguments(buffer, data):
    """The arguments of a write."""
    kind, options = type(buffer).__name__, {"mask": data["mask"]}
    if kind == "SequenceBuffer":
        options["done"] = data["done"]
    if isinstance(buffer.sampler, rb.Prioritized):
        options["priority"] = data["priority"]
    return entry(kind, data["number"], data["done"]), options


def filled(buffer, state, data):
    entries, options = arguments(buffer, data)
    return buffer.extend(state, entries, **options)


def on_host(buffer, data):
    host = getattr(rb, kind := type(buffer).__name__)(
        CAPACITY, ENVS, sampler=buffer.sampler, example=example(kind)
    )
    entries, options = arguments(host, data)
    host.extend(entries, **options)
    return host


def reached(achieved, desired):
    return (achieved == desired) * np.float32(1)


HINDSIGHT = rb.Hindsight(reached, "final", 1.0)


def views(kind, boundaries):
    """Each view's name, its methods' suffix and its options."""
    windows = {name: {"length": 3, "boundaries": name} for name in boundaries}
    if kind != "ReplayBuffer":
        return [
            (name, "", view) for name, view in ({"items": {}} if kind == "ItemBuffer" else windows).items()
        ]
    steps = {"n_step": {"gamma": 0.5, "n_step": 3}, "hindsight": {"gamma": 0.5, "hindsight": HINDSIGHT}}
    return [(name, "", view) for name, view in steps.items()] + [
        (name, "_sequences", view) for name, view in windows.items()
    ]


def use_everything(buffer, boundaries, state, data, key):
    """Write and read in a `scan`, then call all the other methods."""
    kind, facts = type(buffer).__name__, {}

    def write(state, row):
        entries, options = arguments(buffer, row)
        state = buffer.add(state, entries, **options)
        return state, buffer.size(state)

    def change_and_read(state, key):
        newest = buffer.ids(state, newest=1)
        state = buffer.update(state, newest, {"x": -data["number"][:1]})
        if isinstance(buffer.sampler, rb.Prioritized):
            state = buffer.update_priorities(state, newest, data["priority"][:1])
        state = state if kind == "ItemBuffer" else buffer.cut(state)
        return state, {
            name: getattr(buffer, "sample" + suffix)(state, key, 16, **options)
            for name, suffix, options in views(kind, boundaries)
        }

    state, facts["sizes"] = jax.lax.scan(write, state, data)
    state, facts["batches"] = jax.lax.scan(change_and_read, state, key[None])
    facts["can_sample"] = buffer.can_sample(state, *(() if kind == "ItemBuffer" else (5, boundaries[0])))
    facts["is_full"] = buffer.is_full(state)
    return buffer.clear(state), facts


def chances(sampler, data, length, boundaries):
    """A naive model: for each shard, the mass of each start that it can draw, by the start's number."""
    shards = []
    for number in range(4):
        own, masses = shard(data, number), {}
        for env in range(ENVS):
            times = np.flatnonzero(own["mask"][:, env])[-CAPACITY // ENVS :]
            starts = times if boundaries == "pad" else times[: max(len(times) - length + 1, 0)]
            for age, time in enumerate(reversed(starts)):
                if boundaries == "within" and own["done"][time : time + length - 1, env].any():
                    continue
                mass = 1.0
                if isinstance(sampler, rb.Prioritized):
                    mass = float(own["priority"][time, env]) ** sampler.alpha
                elif isinstance(sampler, rb.Recent):
                    mass = 0.5 ** (age * ENVS / sampler.half_life) * (age < sampler.newest / ENVS)
                masses[int(own["number"][time, env])] = mass
        shards.append({start: mass for start, mass in masses.items() if mass})
    return shards


def assert_weighted_as_one_buffer(starts, weights, shards, beta):
    """`starts` and `weights` are `[shard, rows]`."""
    together = {start: mass for masses in shards for start, mass in masses.items()}
    total = sum(together.values())
    least = min(
        together[start] for own, masses in zip(starts, shards, strict=True) if masses for start in own
    )
    for own, weight, masses in zip(starts, weights, shards, strict=True):
        if not masses:
            assert not weight.any()
        for start, mass in masses.items():
            # What the start adds to the mean of `weight * loss` with one buffer.
            expected = mass / total * (mass / least) ** -beta
            chance = mass / sum(masses.values())
            np.testing.assert_allclose(weight[own == start] * chance / 4, expected, rtol=2e-4)
            spread = ((1 - chance) / (chance * len(own))) ** 0.5
            assert weight[own == start].sum() / weights.size == pytest.approx(expected, rel=5 * spread + 1e-3)


@functools.cache
def full_state(kind, sampler):
    buffer = getattr(rbx, kind)(CAPACITY, ENVS, sampler=SAMPLERS[sampler])
    fill = by_shard_map(lambda state, data, _: filled(buffer, state, data))
    empty = sharding.init(buffer, example(kind), mesh())
    return buffer, lambda data, state=empty: fill(state, data, jax.random.key(0))


@functools.cache
def drawing(buffer, boundaries):
    return by_shard_map(
        lambda state, _, key: sharding.sample(buffer, state, key, 4000, 3, boundaries, axis="device")
    )


@functools.cache
def saved_states():
    buffer, fill = full_state("SequenceBuffer", "prioritized")
    data = stream()
    return buffer, fill(data), fill(data | {"number": data["number"] + 1000})


def saved_rows(path):
    return [rb.load(folder).contents()["x"].tolist() for folder in sharding.folders(path)]


def stored_rows(offset=0):
    return [sorted(start + offset for start in own) for own in chances(rb.Uniform(), stream(), 1, "pad")]


class TestFourDevices:
    __test__ = FOUR_DEVICES in os.environ.get("XLA_FLAGS", "")

    @pytest.mark.parametrize(
        ("mapped", "kind", "sampler", "boundaries"),
        [
            (by_shard_map, "ReplayBuffer", "prioritized", ["within"]),
            (by_shard_map, "SequenceBuffer", "recent", BOUNDARIES),
            (by_shard_map, "ItemBuffer", "uniform", []),
            (by_pmap, "SequenceBuffer", "uniform", ["pad"]),
        ],
    )
    def test_each_device_behaves_as_a_host_buffer_of_its_own(self, mapped, kind, sampler, boundaries):
        buffer, data = getattr(rbx, kind)(CAPACITY, ENVS, sampler=SAMPLERS[sampler]), stream()
        run = mapped(functools.partial(use_everything, buffer, boundaries))
        state, facts = run(sharding.init(buffer, example(kind), mesh()), data, jax.random.key(0))

        assert not np.asarray(jax.vmap(buffer.size)(state)).any()
        for number in range(4):
            own, got = shard(data, number), shard(facts, number)
            host = on_host(buffer, own)
            host.update(host.ids(newest=1), {"x": -own["number"][:1]})
            if sampler == "prioritized":
                host.update_priorities(host.ids(newest=1), own["priority"][:1])
            if kind != "ItemBuffer":
                host.cut()
            assert_same(got["sizes"], np.minimum(own["mask"].cumsum(0), CAPACITY // ENVS).sum(1))
            assert got["can_sample"] == host.can_sample(*(() if kind == "ItemBuffer" else (5, boundaries[0])))
            assert got["is_full"] == host.is_full()
            for name, suffix, options in views(kind, boundaries):
                batch = shard(got["batches"][name], 0)
                assert (batch.weight > 0).tolist() == [number < 3] * 16
                assert_same(
                    batch, getattr(host, "get" + suffix)(getattr(batch, "start", batch.ids), **options)
                )

    @pytest.mark.parametrize(
        ("mapped", "kind", "sampler"),
        [
            (by_shard_map, "SequenceBuffer", "prioritized"),
            (by_shard_map, "ItemBuffer", "recent"),
            (by_pmap, "ReplayBuffer", "prioritized"),
            (by_pmap, "ItemBuffer", "recent"),
        ],
    )
    def test_other_pairs_pass_the_checks(self, mapped, kind, sampler):
        """The checks are made while tracing, which takes a small part of the time that compiling does."""
        buffer = getattr(rbx, kind)(CAPACITY, ENVS, sampler=SAMPLERS[sampler])
        state = jax.eval_shape(lambda: sharding.init(buffer, example(kind), mesh()))
        run = mapped(functools.partial(use_everything, buffer, (*BOUNDARIES, "episode")))
        after, _ = jax.eval_shape(run, state, stream(), jax.random.key(0))
        assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, state)

    def test_cursors_chunks_and_future_steps_of_one_env_trace_under_shard_map(self):
        buffer = rbx.SequenceBuffer(2**14, sampler=rb.Uniform(period=2))

        def run(rows, keys):
            state = buffer.extend(buffer.init(np.int32(0)), rows)
            chunks = buffer.sample_chunks(state, keys[0], 2, {"": [-1, 99]}, margin=(1, 1))
            windows, _ = buffer.unread(state, buffer.cursor(state), 2, 3, fill=True, key=keys[0])
            return buffer.future_ids(state, keys[0], chunks.ids), windows

        mapped = jax.shard_map(run, mesh=mesh(), in_specs=SPLIT, out_specs=SPLIT)
        (later, _), windows = jax.eval_shape(mapped, np.zeros(16, np.int32), np.zeros((4, 2), np.uint32))
        assert (later.shape, windows.data.shape) == ((8, 2), (8, 3))

    def test_state_that_is_the_same_everywhere_takes_keys_that_differ(self):
        buffer, state, _ = saved_states()

        def run(state, keys):
            return buffer.sample(state, keys[0], 16, 3, "within").mask

        mapped = jax.shard_map(run, mesh=mesh(), in_specs=(SAME, SPLIT), out_specs=SPLIT)
        assert jax.eval_shape(mapped, shard(state, 0), np.zeros((4, 2), np.uint32)).shape == (64, 3)

    @pytest.mark.parametrize("mapped", [by_shard_map, by_pmap])
    def test_advantages_and_minibatches_are_each_device_s_own(self, mapped):
        value = np.linspace(0, 1, TIME * ENVS, dtype=np.float32).reshape(TIME, ENVS)

        def estimates(module, data):
            given = data["priority"], value, value[::-1]
            return (
                module.gae(*given, data["done"], gamma=0.9, gae_lambda=0.8, mask=data["mask"]),
                # Only the flags differ between devices here.
                module.vtrace(value, value, value, -value, data["done"], gamma=0.9),
            )

        def run(_, data, key):
            def epoch(total, key):
                batches = rbx.minibatches(data["number"], 8, key=key, mask=data["mask"])
                return total + batches.data.sum(), estimates(rbx, data)

            return jax.lax.scan(epoch, 0 * data["number"][0, 0], key[None])

        data = stream()
        totals, got = mapped(run)(np.zeros(4), data, jax.random.key(0))
        assert_same(totals, (data["number"] * data["mask"]).sum((1, 2)))
        for number in range(4):
            expected = jax.tree.leaves(estimates(rb, shard(data, number)))
            np.testing.assert_allclose(jax.tree.leaves(shard(shard(got, number), 0)), expected, atol=1e-4)

    @pytest.mark.parametrize(
        ("sampler", "boundaries"),
        [("uniform", "cross"), ("prioritized", "pad"), ("recent", "cross"), ("recent", "within")],
    )
    def test_weighted_draws_from_unequal_shards_stand_for_one_buffer(self, sampler, boundaries):
        (buffer, fill), data = full_state("SequenceBuffer", sampler), stream()
        batch = jax.device_get(drawing(buffer, boundaries)(fill(data), (), jax.random.key(1)))

        shards, beta = chances(buffer.sampler, data, 3, boundaries), getattr(buffer.sampler, "beta", 0)
        assert_weighted_as_one_buffer(batch.data["x"][..., 0], batch.weight, shards, beta)

    def test_steps_too_new_for_a_window_do_not_count_toward_a_shard_s_mass(self):
        buffer, fill = full_state("SequenceBuffer", "prioritized")
        draw = by_pmap(
            lambda state, _, key: sharding.sample(buffer, state, key, 4000, length=3, beta=1.0, axis="device")
        )
        for newest in (50, 1e12):
            data = stream()
            data["priority"][0, -1, 0] = newest
            batch = jax.device_get(draw(fill(data), (), jax.random.key(1)))
            shards = chances(buffer.sampler, data, 3, "cross")
            assert_weighted_as_one_buffer(batch.data["x"][..., 0], batch.weight, shards, 1.0)

    def test_equal_shards_get_weights_of_one_and_draws_of_their_own(self):
        buffer, fill = full_state("SequenceBuffer", "uniform")
        draw = drawing(buffer, "cross")
        data = {name: np.stack([values[0]] * 4) for name, values in stream().items()}
        batch = jax.device_get(draw(fill(data), (), jax.random.key(1)))
        assert (batch.weight == 1).all()
        assert len({own.tobytes() for own in batch.ids}) == 4

        empty = draw(fill(data | {"mask": data["mask"] & False}), (), jax.random.key(1))
        assert (np.asarray(empty.weight) == 0).all()

    def test_each_member_of_a_mixture_is_weighted_across_its_own_shards(self):
        members = [
            rbx.ItemBuffer(CAPACITY, ENVS, sampler=SAMPLERS[name]) for name in ("uniform", "prioritized")
        ]
        mixture, data = rbx.Mixture(members, [0.5, 0.5]), stream()

        def run(state, data, key):
            def learn(state, key):
                batch = sharding.sample(mixture, state, key, 2000, axis="device")
                return mixture.update_priorities(state, batch.ids, batch.weight * 0 + 7), batch

            state = tuple(filled(member, own, data) for member, own in zip(members, state, strict=True))
            state, batch = jax.lax.scan(learn, state, key[None])
            return batch, mixture.priorities(state, batch.ids), mixture.can_sample(state)

        state = sharding.init(mixture, example("ItemBuffer"), mesh())
        batch, priorities, can = jax.device_get(by_shard_map(run)(state, data, jax.random.key(0)))
        assert jax.eval_shape(by_pmap(run), state, data, jax.random.key(0))[1].shape == priorities.shape
        assert can.tolist() == [True, True, True, False]
        assert_same(priorities, 7.0 * (batch.source == 1) * batch.mask)
        for number, member in enumerate(members):
            rows, shards = batch.source[0, 0] == number, chances(member.sampler, data, 1, "pad")
            beta = getattr(member.sampler, "beta", 0)
            assert_weighted_as_one_buffer(batch.data["x"][:, 0, rows], batch.weight[:, 0, rows], shards, beta)

    def test_donated_state_is_written_in_place(self):
        buffer = rbx.ItemBuffer(100_000)
        state = sharding.init(buffer, np.zeros(4, np.float32), mesh())
        add = by_shard_map(lambda state, item, _: buffer.add(state, item))
        compiled = jax.jit(add, donate_argnums=0).lower(state, np.ones((4, 4), np.float32), 0).compile()
        assert {len(leaf.sharding.device_set) for leaf in jax.tree.leaves(state)} == {4}
        assert compiled.memory_analysis().temp_size_in_bytes < 100_000

    def test_state_comes_back_on_a_mesh_of_another_shape(self, tmp_path):
        (buffer, fill), data = full_state("ReplayBuffer", "uniform"), stream()
        two = jax.tree.map(lambda leaf: leaf[:2], jax.device_get(fill(data)))
        sharding.save(buffer, two, tmp_path)
        grid = Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("model", "data"))
        loaded, state = sharding.load(tmp_path, grid, "data")

        assert loaded == buffer
        assert {leaf.sharding for leaf in jax.tree.leaves(state)} == {
            jax.NamedSharding(grid, PartitionSpec("data"))
        }
        for copy in range(4):
            number = state.counters.addressable_shards[copy].index[0].start
            own = jax.tree.map(
                lambda leaf, copy=copy: np.asarray(leaf.addressable_shards[copy].data)[0], state
            )
            host = on_host(buffer, shard(data, number))
            assert_same(buffer.contents(own), host.contents())
            assert_same(buffer.ids(own), host.ids())

    @pytest.mark.parametrize(
        ("shape", "grid", "spec"),
        [((4, 2), (4,), ("a",)), ((8,), (4,), ("a",)), ((2, 2), (2, 2), ("a", "b"))],
    )
    def test_state_with_more_axes_or_shards_than_devices_comes_back_as_it_lay(
        self, shape, grid, spec, tmp_path
    ):
        devices = Mesh(np.array(jax.devices()).reshape(grid), spec)
        placed = jax.NamedSharding(devices, PartitionSpec(*spec))
        sharding.save(NUMBERED, jax.device_put(numbered_states(*shape), placed), tmp_path)
        loaded = sharding.load(tmp_path, devices)
        assert_numbered(loaded, shape)
        assert all(leaf.sharding.is_equivalent_to(placed, leaf.ndim) for leaf in jax.tree.leaves(loaded[1]))
        assert_numbered(sharding.load(tmp_path), shape)
        with pytest.raises(ValueError, match=r"mesh: expected .* got 3"):
            sharding.load(tmp_path, mesh(3))

    def test_resumed_shards_go_on_as_if_never_saved(self, tmp_path):
        buffer, state, _ = saved_states()
        with jax.set_mesh(mesh()):
            sharding.save(buffer, state, tmp_path / "new" / "shards")
            _, loaded = sharding.load(tmp_path / "new" / "shards", mesh(), cut=False)
        assert saved_rows(tmp_path / "new" / "shards") == stored_rows()

        _, fill = full_state("SequenceBuffer", "prioritized")
        more, draw = stream(), drawing(buffer, "pad")
        more["mask"][:, :2], more["mask"][:, 2:] = True, False
        key = jax.random.key(2)
        assert_same(draw(fill(more, loaded), (), key), draw(fill(more, state), (), key))
        with pytest.raises(ValueError, match=r"expected 4 devices .* got 2.*folders"):
            sharding.load(tmp_path / "new" / "shards", mesh(2))

    def test_save_that_fails_at_any_rename_leaves_every_shard_as_it_was(self, tmp_path, monkeypatch):
        buffer, old, new = saved_states()
        sharding.save(buffer, old, tmp_path)
        (tmp_path / "notes.txt").write_text("mine")
        before, replace = sorted(tmp_path.rglob("*")), os.replace
        for failing in range(100):
            calls = iter(range(1000))

            def fail(*paths, calls=calls, failing=failing):
                if next(calls) == failing:
                    raise OSError(28, "No space left on device")
                replace(*paths)

            monkeypatch.setattr(os, "replace", fail)
            try:
                sharding.save(buffer, new, tmp_path)
            except OSError:
                assert saved_rows(tmp_path) == stored_rows()
                assert sorted(tmp_path.rglob("*")) == before
            else:
                break
        assert failing > 4
        assert saved_rows(tmp_path) == stored_rows(1000)
        assert len(list(tmp_path.glob("save-*"))) == 1
        assert (tmp_path / "notes.txt").read_text() == "mine"

    def test_save_killed_between_shards_is_ignored_and_then_cleared_away(self, tmp_path):
        buffer, old, new = saved_states()
        sharding.save(buffer, old, tmp_path)
        program = (
            "import os, sys, replaybank as rb; from replaybank.checkpoint import shards; "
            "shards.save(sys.argv[1], 4, lambda n, folder: os._exit(9) if n == 2 else rb.ItemBuffer(1).save(folder))"
        )
        assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == 9
        assert len(list(tmp_path.glob("save-*"))) == 2
        assert saved_rows(tmp_path) == stored_rows()
        sharding.save(buffer, new, tmp_path)
        assert len(list(tmp_path.glob("save-*"))) == 1

    def test_unchanged_data_is_not_written_again(self, tmp_path):
        buffer, state, _ = saved_states()
        sharding.save(buffer, state, tmp_path)
        before = {path.stat().st_ino for path in tmp_path.rglob("*.npy")}
        sharding.save(buffer, state, tmp_path)
        assert {path.stat().st_ino for path in tmp_path.rglob("*.npy")} == before

    def test_damage_is_named_by_load_and_by_verify(self, tmp_path, capsys):
        buffer, state, _ = saved_states()
        sharding.save(buffer, state, tmp_path)
        assert main(["verify", str(tmp_path)]) == 0
        assert main(["inspect", str(tmp_path)]) == 3
        assert "4 shards" in capsys.readouterr().err

        (file,) = sharding.folders(tmp_path)[1].glob("steps-*")
        file.write_bytes(file.read_bytes()[:-1] + b"\x55")
        assert main(["verify", str(tmp_path)]) == 1
        assert str(file) in capsys.readouterr().err
        with pytest.raises(ValueError, match=file.name):
            sharding.load(tmp_path, mesh())

        pointer = tmp_path / "replaybank-shards.json"
        good = json.loads(pointer.read_text())
        for change in (
            {"save": "../elsewhere"},
            {"shards": 3},
            {"shards": 10**12},
            {"version": 3},
            {"shape": [3]},
            {"shape": [-2, -2]},
            {"shape": 4},
            {"devices": 3},
            {"devices": 0},
        ):
            pointer.write_text(json.dumps(good | change))
            with pytest.raises(ValueError, match=pointer.name):
                sharding.load(tmp_path, mesh())
        with pytest.raises(ValueError, match="left alone"):
            sharding.save(buffer, state, tmp_path)

    def test_bad_input_is_refused_with_the_way_out(self, tmp_path):
        buffer, state, _ = saved_states()
        one, path = shard(state, 0), tmp_path / "shards"
        rb.ItemBuffer(1).save(tmp_path / "plain")
        for message, call in {
            "inside shard_map": lambda: sharding.local(state),
            "mesh's axes": lambda: sharding.init(buffer, 0, mesh(), "batch"),
            "jax.sharding.Mesh": lambda: sharding.init(buffer, 0, jax.devices()),
            "one of replaybank.jax": lambda: sharding.init(rb.ItemBuffer(4), 0, mesh()),
            "enclosing shard_map": lambda: sharding.sample(
                buffer, one, jax.random.key(0), 4, 2, axis="device"
            ),
            "buffer.save": lambda: sharding.save(buffer, one, path),
            "another buffer": lambda: sharding.save(rbx.SequenceBuffer(4), state, path),
            "each member": lambda: sharding.save(rbx.Mixture([buffer], [1]), (state,), path),
            "outside jit": lambda: jax.eval_shape(lambda state: sharding.save(buffer, state, path), state),
            "another path": lambda: sharding.save(buffer, state, tmp_path / "plain"),
            "use load": lambda: sharding.load(tmp_path / "plain", mesh()),
        }.items():
            with pytest.raises((ValueError, TypeError), match=message):
                call()
        assert not path.exists()
