"""ManiSkill: a group `traj_<id>` for each episode, with T actions and T+1 observations and states."""

from replaybank.datasets.errors import DamagedFile, NeedsOption, listing
from replaybank.datasets.files.arrays import read_flags, trimmed
from replaybank.datasets.files.hdf5 import Group
from replaybank.datasets.files.json_files import read_object
from replaybank.datasets.files.opening import numbered
from replaybank.datasets.formats import spellings
from replaybank.datasets.formats.source import Source, other_arrays, require
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows, last_row
from replaybank.datasets.trees import flatten


def recognises(source: Source) -> bool:
    """Whether the groups are ManiSkill's: home-made files call theirs `traj_<id>` too."""
    if not isinstance(root := source.members, Group) or not (names := numbered(root, "traj_#")):
        return False
    keys = set(root.names_in(names[0]))
    return "actions" in keys and ("env_states" in keys or {"obs", "terminated", "truncated"} <= keys)


def tables(source: Source) -> TableSet:
    """A table for each episode. The JSON file of the same stem, if there is one, is the metadata."""
    file, names = source.only_file(), numbered(source.members, "traj_#")
    if not isinstance(source.members, Group) or not names:
        raise source.mismatch("HDF5 groups named 'traj_<id>'")
    beside = file.path and file.path.with_suffix(".json")
    metadata = read_object(beside, beside.name) if beside and beside != file.path and beside.exists() else {}
    entries = metadata.get("episodes")
    listed = {
        f"traj_{entry.get('episode_id')}": entry.get("elapsed_steps")
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict)
    }
    parts = numbered({*names, *listed}, "traj_#")

    def make(part: int, root: Group) -> Table:
        if parts[part] not in root:
            raise DamagedFile("is absent, although the JSON file lists it.")
        table = _table(root.group(parts[part]), source.options.obs_key)
        return table.check_length("'elapsed_steps'", listed.get(parts[part]))

    return source.tables_in_file(parts, make, metadata=metadata)


def _table(episode: Group, obs_key: str | None) -> Table:
    key = obs_key or "obs"
    obs = episode.get(key)
    if not obs_key and not any(array.shape and all(array.shape[1:]) for array in flatten(obs).values()):
        raise NeedsOption(
            f"has no observations, only {listing(episode)}, as after recording with the obs_mode 'none'. Add "
            "them with ManiSkill's replay_trajectory, or read with obs_key='env_states' to observe the "
            "simulator's state."
        )
    require(episode, "maniskill", key, "actions")
    action = episode["actions"]
    steps, rewards = count_rows(action, "actions"), spellings.usual("reward", "rewards", episode)

    def read_stored_flags(rows: int) -> StoredFlags:
        terminated, truncated = (read_flags(episode.get(name), rows) for name in ("terminated", "truncated"))
        return StoredFlags(terminated, truncated, last_row(rows))

    # Of T+1 simulator states, a step takes the one in which its action was chosen.
    extras = other_arrays(episode, key, "obs", "actions", rewards, "terminated", "truncated")
    extras = trimmed(extras, steps + 1, 0, steps)
    return Table(obs, action, episode.get(rewards), read_stored_flags, extras=extras, may_hold_final=True)
