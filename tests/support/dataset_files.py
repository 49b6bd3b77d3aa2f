"""Known episodes, written the way each dataset format's makers write them."""

import json
from typing import NamedTuple

import h5py
import numpy as np
import optree

from replaybank import Step


class Episode(NamedTuple):
    """T actions and rewards, and T+1 observations."""

    obs: object
    action: np.ndarray
    reward: np.ndarray
    terminated: bool

    @property
    def last(self):
        return np.arange(len(self.reward)) == len(self.reward) - 1


def play(lengths=(4, 1, 6, 3, 1, 2, 5, 2, 3, 7, 2, 4), seed=0):
    """Random episodes, every third terminated. Over ten, so that names sorted as text come out wrong."""
    rng = np.random.default_rng(seed)
    return [
        Episode(*(rng.random(shape, np.float32) for shape in ((n + 1, 3), (n, 2), n)), i % 3 == 1)
        for i, n in enumerate(lengths)
    ]


def join(trees):
    return optree.tree_map(lambda *leaves: np.concatenate(leaves), *trees)


def rows(tree, index):
    return optree.tree_map(lambda leaf: leaf[index], tree)


def steps_of(episodes, final=True):
    """The steps that a reader should give. Without `final`, the file lost each last observation."""
    steps = []
    for episode in episodes:
        obs, action, reward, terminated = episode
        if not final and terminated:
            obs = join([rows(obs, np.s_[:-1]), rows(obs, np.s_[-2:-1])])
        elif not final:
            obs, action, reward = rows((obs, action, reward), np.s_[:-1])
        last = np.arange(len(reward)) == len(reward) - 1
        flags = last & terminated, last & (not terminated)
        steps.append(Step(rows(obs, np.s_[:-1]), action, reward, rows(obs, np.s_[1:]), *flags))
    return join(steps)


def everything(dataset):
    return join(list(dataset))


def d4rl_arrays(episodes, final=True):
    steps = steps_of(episodes)
    arrays = {"observations": steps.obs, "actions": steps.action, "rewards": steps.reward}
    arrays |= {"terminals": steps.terminated, "timeouts": steps.truncated}
    return arrays | ({"next_observations": steps.next_obs} if final else {})


def counting(obs, terminals=(), timeouts=(), **more):
    """D4RL's arrays for a worked case. Flags are given as row numbers, and row i earns i + 1."""
    numbers = np.arange(len(obs))
    return {
        "observations": np.array(obs, np.float32),
        "actions": numbers.astype(np.int32),
        "rewards": np.float32(numbers + 1),
        "terminals": np.isin(numbers, terminals),
        "timeouts": np.isin(numbers, timeouts),
        **{key: np.array(value, np.float32) for key, value in more.items()},
    }


def save_hdf5(path, members, **settings):
    def fill(group, tree):
        for key, value in tree.items():
            if isinstance(value, dict):
                fill(group.require_group(key), value)
            elif isinstance(value, np.ndarray) and value.ndim:
                group.create_dataset(key, data=value, **settings)
            else:
                group[key] = value

    with h5py.File(path, "w") as file:
        fill(file, members)
    return path


def save_npz(path, members, compress=True):
    with open(path, "wb") as file:
        (np.savez_compressed if compress else np.savez)(file, **members)
    return path


def d4rl(path, episodes, final=True):
    return save_hdf5(path, d4rl_arrays(episodes, final), compression="gzip")


def with_final_rows(episodes):
    """Flat arrays with T+1 rows an episode: observations, actions and the flag of each last row."""
    return join(
        [(e.obs, np.concatenate([e.action, e.action[:1]]), np.append(False, e.last)) for e in episodes]
    )


def ogbench(path, episodes):
    obs, action, last = with_final_rows(episodes)
    return save_npz(path, {"observations": obs, "actions": action, "terminals": last})


def after_dummy(values):
    return np.concatenate([np.zeros_like(values[:1]), values])


def drq_arrays(episode):
    discount = np.append(1, ~(episode.last & episode.terminated)).astype(np.float32)
    action, reward = after_dummy(episode.action), after_dummy(episode.reward)
    return {
        "observation": episode.obs,
        "action": action,
        "reward": reward[:, None],
        "discount": discount[:, None],
    }


def dreamer_arrays(episode):
    last = after_dummy(episode.last)
    arrays = {
        "vector": episode.obs,
        "action": after_dummy(episode.action),
        "reward": after_dummy(episode.reward),
    }
    return arrays | {"is_first": last[::-1], "is_last": last, "is_terminal": last & episode.terminated}


def npz_folder(path, episodes, arrays=drq_arrays):
    path.mkdir()
    for i, episode in enumerate(episodes):
        # The length in the name is one too many, as some writers have it.
        save_npz(path / f"episode_{i}_{len(episode.reward) + 1}.npz", arrays(episode))
    return path


def robomimic(path, episodes, final=True, edit=lambda demo: demo):
    demos = {}
    for i, episode in enumerate(episodes):
        demo = {"obs": rows(episode.obs, np.s_[:-1]), "actions": episode.action, "rewards": episode.reward}
        demo |= {"dones": (episode.last & episode.terminated).astype(np.int64), "states": np.zeros(0)}
        demos[f"demo_{i}"] = edit(demo | ({"next_obs": rows(episode.obs, np.s_[1:])} if final else {}))
    save_hdf5(path, {"data": demos, "mask": {"valid": np.array([b"demo_10", b"demo_2"])}})
    with h5py.File(path, "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift"})
    return path


def d3rlpy_v2(path, episodes, version="2.1"):
    members = {"columns": ["observations", "actions", "rewards", "terminated"], "version": version}
    members["num_episodes"] = len(episodes)
    for i, (obs, action, reward, terminated) in enumerate(episodes):
        parts = {f"_{j}": part for j, part in enumerate(obs)} if isinstance(obs, tuple) else {"": obs}
        members |= {f"observations_{i}{suffix}": part[:-1] for suffix, part in parts.items()}
        members |= {f"actions_{i}": action, f"rewards_{i}": reward[:, None], f"terminated_{i}": terminated}
    return save_hdf5(path, members)


def d3rlpy_v1_arrays(episodes):
    arrays = d4rl_arrays(episodes, final=False)
    arrays["episode_terminals"] = (arrays["terminals"] | arrays.pop("timeouts")).astype(np.float32)
    return arrays | {
        "terminals": arrays["terminals"].astype(np.float32),
        "discrete_action": False,
        "version": "1.0",
    }


def d3rlpy_v1(path, episodes):
    return save_hdf5(path, d3rlpy_v1_arrays(episodes))


def d3rlpy_v0(path, episodes):
    obs, action, last = with_final_rows(episodes)
    reward, terminals = join([(after_dummy(e.reward), after_dummy(e.last & e.terminated)) for e in episodes])
    members = {"observations": obs, "actions": action, "rewards": reward, "terminals": terminals}
    return save_hdf5(path, members | {"episode_terminals": last, "discrete_action": False})


def minari(path, episodes, layout="hdf5", obs_space=None, action_space=None, infos=None, **settings):
    """Let Minari itself write the episodes."""
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    path.mkdir()
    spaces = obs_space or Box(-np.inf, np.inf, (3,)), action_space or Box(0, 1, (2,))
    storage = MinariStorage.new(path / "data", *spaces, data_format=layout, **settings)
    storage.update_episodes(
        EpisodeBuffer(
            seed=2**64 - 1 - i,
            observations=e.obs,
            actions=e.action,
            rewards=e.reward,
            terminations=e.last & e.terminated,
            truncations=e.last & (not e.terminated),
            infos=infos(i, e) if infos else {},
        )
        for i, e in enumerate(episodes)
    )
    return path


def edit_metadata(path, *removed, **changed):
    file = path / "data" / "metadata.json"
    metadata = json.loads(file.read_text()) | changed
    file.write_text(json.dumps({key: value for key, value in metadata.items() if key not in removed}))


WRITERS = {
    "d4rl": ("d4rl", d4rl, True),
    "d4rl without next observations": ("d4rl", lambda path, episodes: d4rl(path, episodes, False), False),
    "minari hdf5": ("minari", minari, True),
    "minari arrow": ("minari", lambda path, episodes: minari(path, episodes, "arrow"), True),
    "minari parquet": ("minari", lambda path, episodes: minari(path, episodes, "parquet"), True),
    "npz folder": ("npz", npz_folder, True),
    "robomimic": ("robomimic", robomimic, True),
    "robomimic without next_obs": (
        "robomimic",
        lambda path, episodes: robomimic(path, episodes, False),
        False,
    ),
    "d3rlpy 2.1": ("d3rlpy", d3rlpy_v2, False),
    "d3rlpy 1.0": ("d3rlpy", d3rlpy_v1, False),
    "d3rlpy without a version": ("d3rlpy", d3rlpy_v0, True),
}
"""For each layout that stores rewards: its format, its writer, and whether it keeps final observations."""
