"""`gae` and `vtrace` on every runtime, against worked cases and the sums that define them."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

import replaybank.jax as rbx
from replaybank.jax import advantages

SHAPE = (12, 5)


def trajectories(shape=SHAPE, dtype=np.float32):
    rng = np.random.default_rng(0)
    numbers = {name: rng.normal(size=shape).astype(dtype) for name in ("reward", "value", "next_value")}
    flags = {name: rng.random(shape) < 0.15 for name in ("terminated", "truncated")}
    return {**numbers, **flags, "mask": rng.random(shape) < 0.8}


def by_definition(data, gamma, decay, log_ratio=0.0, clips=(1, 1, 1)):
    """Sum each step's weighted errors forwards, as the V-trace paper does. With ratios of 1 it is GAE."""
    shape = data["value"].shape
    rho, c, pg_rho = (np.minimum(np.exp(log_ratio + np.zeros(shape)), clip) for clip in clips)
    reward, value, next_value = (data[name].astype(float) for name in ("reward", "value", "next_value"))
    error = reward + gamma * next_value * ~data["terminated"] - value
    ends = data["terminated"] | data["truncated"]
    advantage, returns = np.zeros(shape), np.zeros(shape)
    for at in reversed(list(zip(*np.nonzero(data["mask"]), strict=True))):
        ahead = [(t, *at[1:]) for t in range(at[0], shape[0])]
        ahead = itertools.takewhile(lambda step: data["mask"][step] or not ends[step], ahead)
        ahead = [step for step in ahead if data["mask"][step]]
        returns[at], weight = value[at], 1.0
        for step in ahead:
            returns[at] += weight * rho[step] * error[step]
            weight *= 0 if ends[step] else gamma * decay * c[step]
        gain = 0 if ends[at] or len(ahead) == 1 else returns[ahead[1]] - value[ahead[1]]
        advantage[at] = pg_rho[at] * (error[at] + gamma * decay * gain)
    return advantage, returns


@pytest.fixture(params=["gae", "vtrace"])
def estimate(request, lib):
    """`gae`, or `vtrace` on-policy, which must give the same."""

    def on_policy(reward, value, next_value, *flags, gae_lambda, **options):
        zeros = np.zeros(np.shape(value), np.float32)
        return lib.vtrace(reward, value, next_value, zeros, *flags, vtrace_lambda=gae_lambda, **options)

    return lib.gae if request.param == "gae" else on_policy


def test_truncation_bootstraps_from_the_final_value_and_stops_the_trace(estimate):
    advantage, _ = estimate([1, 1000], [0, 0], [10, 7], [0, 1], [1, 0], gamma=0.9, gae_lambda=1)
    assert_allclose(advantage, [10, 1000])


@pytest.mark.parametrize(
    ("terminated", "truncated", "first"),
    [([0, 0, 0], [0, 1, 0], 1), ([0, 1, 0], None, 1), ([0] * 3, None, 101)],
)
def test_a_flag_on_a_masked_row_still_ends_the_trace(estimate, terminated, truncated, first):
    zeros, mask = [0] * 3, [True, False, True]
    advantage, returns = estimate(
        [1, 1, 100], zeros, zeros, terminated, truncated, mask=mask, gamma=1, gae_lambda=1
    )
    assert advantage.tolist() == returns.tolist() == [first, 0, 100]


def test_rewards_add_up_with_their_discounts(estimate):
    advantage, returns = estimate([1, 2, 100], [0] * 3, [0] * 3, [False] * 3, gamma=0.5, gae_lambda=1)
    assert advantage.tolist() == returns.tolist() == [27, 52, 100]
    assert advantage.dtype == returns.dtype == np.float32


@pytest.mark.parametrize("shape", [(12,), SHAPE, (6, 3, 2), (1, 70), (4, 2, 130), (0, 3), (3, 0)])
def test_any_trailing_axes_agree_with_the_definition(estimate, shape):
    data = trajectories(shape)
    assert_allclose(estimate(**data, gamma=0.9, gae_lambda=0.8), by_definition(data, 0.9, 0.8), atol=1e-5)


@pytest.mark.parametrize("clips", [(1, 1, 1), (2.0, 0.7, 1.5), (math.inf,) * 3])
def test_vtrace_bounds_each_ratio_on_its_own(lib, clips):
    data, log_ratio = trajectories(), np.random.default_rng(1).normal(0, 0.7, SHAPE).astype(np.float32)
    options = dict(zip(("clip_rho", "clip_c", "clip_pg_rho"), clips, strict=True))
    got = lib.vtrace(**data, log_ratio=log_ratio, gamma=0.9, vtrace_lambda=0.8, **options)
    assert_allclose(got, by_definition(data, 0.9, 0.8, log_ratio, clips), atol=1e-4)


def test_extreme_ratios_are_bounded_without_a_nan(lib):
    advantage, returns = lib.vtrace([1, 1, 1], [0] * 3, [0] * 3, [1e4, -np.inf, 0], [0] * 3, gamma=1)
    assert (advantage.tolist(), returns.tolist()) == ([1, 0, 1], [1, 0, 1])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_stays_in_its_episode_and_never_leaves_what_is_unused(estimate, bad):
    advantage, returns = estimate(
        [1, bad, 2, 3, bad],
        [0, bad, 0, 0, bad],
        [0, bad, bad, 4, bad],
        [0, 0, 1, 0, 0],
        [0, 0, 0, 1, 0],
        mask=[True, False, True, True, True],
        gamma=1,
        gae_lambda=1,
    )
    assert advantage[:4].tolist() == returns[:4].tolist() == [3, 0, 2, 7]
    assert np.isnan(advantage[4])


def test_float64_keeps_its_precision(estimate):
    data = trajectories(dtype=np.float64)
    with jax.enable_x64(True):
        got = estimate(**data, gamma=0.9, gae_lambda=0.8)
    assert got[0].dtype == got[1].dtype == np.float64
    assert_allclose(got, by_definition(data, 0.9, 0.8), atol=1e-13)


def test_columns_views_and_tensors_are_ordinary_input_and_stay_unchanged(lib):
    import torch

    data = trajectories()
    given = {
        "reward": data["reward"][..., None],
        "value": torch.tensor(data["value"], requires_grad=True),
        "next_value": np.asfortranarray(data["next_value"]),
        "terminated": data["terminated"].astype(np.float32)[..., None],
        "truncated": jnp.asarray(data["truncated"]),
        "mask": data["mask"].tolist(),
    }
    assert_allclose(lib.gae(**given, gamma=0.9, gae_lambda=0.8), by_definition(data, 0.9, 0.8), atol=1e-5)
    assert (data["reward"] == trajectories()["reward"]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": np.zeros((11, 5))}, r"reward: expected float..\[12, 5\], got float64\[11, 5\]"),
        ({"next_value": np.zeros(5)}, r"next_value: .*got float64\[5\].*each step"),
        ({"terminated": np.zeros(12, bool)}, r"terminated: expected bool\[12, 5\]"),
        ({"terminated": np.full(SHAPE, 0.99)}, "terminated: .*0 and 1"),
        ({"truncated": True}, "truncated: expected"),
        ({"mask": np.ones(SHAPE)}, "mask: expected bool"),
        ({"value": 0.0}, "value: .*time axis"),
        ({"reward": None}, "reward: expected an array"),
        ({"reward": np.zeros(SHAPE, complex)}, "reward: expected float32, got complex"),
        ({"gamma": 1.01}, "gamma: .*0 to 1"),
        ({"gamma": math.nan}, "gamma: .*0 to 1"),
        ({"gamma": np.ones(5)}, "gamma: expected a number"),
        ({"gae_lambda": -0.1}, "_lambda: .*0 to 1"),
    ],
)
def test_bad_input_is_refused_by_name(estimate, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimate(**{**trajectories(), "gamma": 0.9, "gae_lambda": 0.8, **change})


@pytest.mark.parametrize("change", [{"clip_c": -1}, {"clip_rho": math.nan}, {"log_ratio": np.zeros(12)}])
def test_bad_ratios_and_bounds_are_refused_by_name(lib, change):
    with pytest.raises(ValueError, match=f"{next(iter(change))}: expected"):
        lib.vtrace(**{**trajectories(), "log_ratio": np.zeros(SHAPE), "gamma": 0.9, **change})


def test_jax_gamma_may_be_swept_and_shapes_are_refused_while_tracing():
    data = trajectories()
    sweep = jax.vmap(lambda data, gamma: rbx.gae(**data, gamma=gamma, gae_lambda=0.8), (None, 0), 1)
    got = np.array(jax.jit(sweep)(data, jnp.array([0.5, 0.9])))
    assert_allclose(got[:, :, 0], by_definition(data, 0.5, 0.8), atol=1e-5)
    assert_allclose(got[:, :, 1], by_definition(data, 0.9, 0.8), atol=1e-5)
    with pytest.raises(ValueError, match="reward: expected"):
        jax.eval_shape(sweep, {**data, "reward": data["reward"][1:]}, jnp.ones(2))


@pytest.fixture(params=[("cpu", True), ("cpu", False), ("default", False)], ids=str)
def method(request, monkeypatch):
    """The options for each way in which JAX sums the traces. All of them run on any device."""
    platform, stop_gradient = request.param
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, **ways: ways[platform](*args))
    advantages._estimate.clear_cache()
    yield {"stop_gradient": stop_gradient}
    advantages._estimate.clear_cache()


@pytest.mark.parametrize("length", [2, 17, 32])
def test_jax_methods_agree_with_the_definition_and_keep_a_nan_in_its_episode(method, length):
    data = trajectories((length, 6))
    data["terminated"][:, :2] = data["truncated"][:, :2] = False
    data["mask"][-2:] = data["truncated"][-2, 1:] = True
    log_ratio = data["value"] / 4
    expected = np.array(by_definition(data, 1, 0.99, log_ratio, (1, 2, 1)))
    data["reward"][-1, 1:] = expected[:, -1, 1:] = np.nan
    got = rbx.vtrace(**data, log_ratio=log_ratio, gamma=1, vtrace_lambda=0.99, clip_c=2, **method)
    assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("varying", ["reward", "truncated", "gae_lambda"])
def test_jax_methods_run_in_shard_map_whichever_input_varies(method, varying):
    data = {**trajectories(), "mask": None, "gae_lambda": np.float32(0.8)}

    def run(array):
        return rbx.gae(**{**data, varying: array[0]}, gamma=0.9, **method)

    mesh, split = Mesh(jax.devices()[:1], ("device",)), PartitionSpec("device")
    got = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=split, out_specs=split))(data[varying][None])
    assert_allclose(got, by_definition({**data, "mask": np.ones(SHAPE, bool)}, 0.9, 0.8), atol=1e-5)


def test_jax_methods_may_be_mapped_over_envs(method):
    data = trajectories()
    got = jax.vmap(lambda data: rbx.gae(**data, gamma=0.9, gae_lambda=0.8, **method), 1, 1)(data)
    assert_allclose(got, by_definition(data, 0.9, 0.8), atol=1e-5)


def test_jax_methods_run_with_jit_disabled(method):
    zeros = [0] * 3
    with jax.disable_jit():
        got, _ = rbx.gae([1, 2, 4], zeros, zeros, zeros, gamma=0.5, gae_lambda=1, **method)
    assert got.tolist() == [3, 4, 4]


def test_jax_program_does_not_grow_with_the_rollout(method):
    def lines(length):
        def both(data):
            options = {**data, "gamma": 0.9, **method}
            return rbx.gae(**options, gae_lambda=0.8), rbx.vtrace(**options, log_ratio=data["value"])

        return jax.jit(both).lower(trajectories((length, 2))).as_text().count("\n")

    assert lines(8) == lines(512)


def test_jax_targets_carry_a_gradient_only_when_asked(method):
    def total(reward, gae_lambda, **options):
        zeros = [0] * 3
        return rbx.gae(reward, zeros, zeros, zeros, gamma=0.5, gae_lambda=gae_lambda, **options)[1].sum()

    def gradients(gae_lambda, **options):
        return np.hstack(jax.grad(total, (0, 1))(jnp.ones(3), gae_lambda, **options)).tolist()

    if method["stop_gradient"]:
        assert gradients(1.0) == [0, 0, 0, 0]
    else:
        # With rewards of 1 the total is 3 + lambda + lambda**2 / 4.
        assert gradients(1.0, **method) == [1, 1.5, 1.75, 1.5]
        assert gradients(0.0, **method) == [1, 1, 1, 1]
