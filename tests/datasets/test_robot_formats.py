"""zarr stores, ManiSkill, ALOHA and imitation, and all robot formats under damage and on the command line."""

import itertools
import json
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from matplotlib.image import imread
from support import robot_files as robots
from support.dataset_files import everything, join, play, save_npz, steps_of
from support.limits import run_limited
from support.refusals import MakesFolder, fuzz, refusal
from support.robot_files import demos, same_frames

import replaybank as rb
from replaybank import checkpoint, datasets
from replaybank.cli import main
from replaybank.core import memory

DEMOS = demos((4, 1, 6, 3, 1, 2, 5, 2, 3, 7, 2, 4))
WHOLE = join(DEMOS)
ENDS = np.cumsum([len(demo.action) for demo in DEMOS]) - 1
equal = np.testing.assert_array_equal


def zipped(folder, inside=False):
    root, base = (folder.parent, folder.name) if inside else (folder, ".")
    return folder.with_name(shutil.make_archive(str(folder), "zip", root, base).rpartition("/")[2])


def check_rows(steps, state):
    after = np.arange(len(WHOLE.action)) + 1
    after[ENDS] = ENDS
    equal(steps.obs[state], WHOLE.state)
    equal(steps.next_obs[state], WHOLE.state[after])
    equal(steps.action, WHOLE.action)
    equal(np.flatnonzero(steps.truncated), ENDS)
    assert not steps.terminated.any() and not steps.reward.any()


@pytest.mark.parametrize("pack", [lambda folder: folder, zipped, lambda folder: zipped(folder, True)])
def test_a_zarr_store_in_a_folder_or_a_zip_file(pack, chunking, tmp_path):
    dataset = datasets.read(pack(robots.zarr_store(tmp_path / "store", DEMOS)))
    check_rows(steps := everything(dataset), "state")
    equal(steps.obs["img"], WHOLE.frames)
    assert dataset.format == "zarr" and not any(finding.suspicious for finding in dataset.report())


@pytest.mark.skipif(zarr.__version__ < "3", reason="zarr 2 does not know version 3 of the format.")
def test_a_store_in_version_3_of_the_format(tmp_path):
    root = zarr.open_group(tmp_path, mode="w")
    root.create_array("meta/episode_ends", data=ENDS + 1)
    root.create_array("data/state", data=WHOLE.state, chunks=(2, 3), shards=(8, 3))
    root.create_array("data/action", data=WHOLE.action, chunks=(7, 1))
    check_rows(everything(dataset := datasets.read(tmp_path)), "state")
    assert not any(finding.suspicious for finding in dataset.report())


def test_keys_choose_among_a_stores_arrays(tmp_path):
    arrays = {"state": WHOLE.state, "img": WHOLE.frames, "u": WHOLE.action, "score": WHOLE.state[:, 0]}
    store = robots.zarr_store(tmp_path, DEMOS, arrays)
    refusal(store, r"no array 'action'.*keys=\{'action': 'u'\}")
    steps = everything(datasets.read(store, keys={"obs": ["state"], "action": "u", "reward": "score"}))
    assert list(steps.obs) == ["state"] and steps.extras is None
    equal(steps.reward, WHOLE.state[:, 0])


def test_umis_action_is_joined_from_each_robots_pose(tmp_path):
    parts = {"eef_pos": WHOLE.state, "eef_rot_axis_angle": -WHOLE.state, "gripper_width": WHOLE.action[:, :1]}
    arrays = {f"robot{i}_{name}": array + i for i in range(2) for name, array in parts.items()}
    steps = everything(datasets.read(zipped(robots.zarr_store(tmp_path / "umi", DEMOS, arrays))))
    equal(steps.action, np.hstack(list(arrays.values())))
    assert set(steps.obs) == set(arrays)


def test_umis_jpeg_xl_frames(tmp_path):
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    store = robots.zarr_store(tmp_path / "umi", DEMOS)
    robots.save_zarr_array(store / "data/camera0_rgb", WHOLE.frames, 1, codecs.Jpegxl(lossless=True))
    equal(everything(datasets.read(zipped(store))).obs["camera0_rgb"], WHOLE.frames)


def test_a_real_robot_recording_takes_its_frames_from_the_faster_videos(tmp_path):
    robots.recording(tmp_path, DEMOS[:3])
    same_frames(everything(datasets.read(tmp_path)).obs["camera_1"], WHOLE.frames[:11])
    (tmp_path / "videos/2/1.mp4").unlink()
    refusal(tmp_path, r"'videos/2/1.mp4' is missing.*omit=\['obs/camera_1'\]")
    assert datasets.read(tmp_path, omit="obs/camera_1").num_steps == 11


def test_a_recordings_last_frame_repeats_for_ten_rows_at_most(tmp_path):
    (demo,) = demos([14])
    robots.save_video(
        robots.recording(tmp_path, [demo]) / "videos/0/1.mp4", demo.frames[:4].repeat(3, 0), rate=30
    )
    dataset = datasets.read(tmp_path)
    same_frames(dataset[0].obs["camera_1"], demo.frames[np.minimum(np.arange(14), 3)])
    assert [each.count for each in dataset.report(deep=False) if each.kind == "repeated_frames"] == [10]
    robots.save_video(tmp_path / "videos/0/1.mp4", demo.frames[:3].repeat(3, 0), rate=30)
    refusal(tmp_path, "ends 11 rows early")


@pytest.mark.parametrize("lost", ["**/.z*", "data/state/.z*"])
@pytest.mark.parametrize("pack", [lambda folder: folder, zipped])
def test_a_store_without_its_dot_files(lost, pack, tmp_path):
    store = robots.zarr_store(tmp_path / "store", DEMOS)
    for path in list(store.glob(lost)):
        path.unlink()
    refusal(pack(store), "without its dot-files.*'data/state'.*hidden files")


@pytest.mark.parametrize("place", ["compressor", "filters"])
@pytest.mark.parametrize("codec", ["pickle", "homemade"])
def test_an_unknown_codec_or_a_pickle_is_never_run(codec, place, tmp_path):
    store = robots.zarr_store(tmp_path / "store", DEMOS)
    described = json.loads((store / "data/img/.zarray").read_text()) | {"compressor": None}
    described[place] = {"id": codec} if place == "compressor" else [{"id": codec}]
    (store / "data/img/.zarray").write_text(json.dumps(described))
    (store / "data/img/0.0.0.0").write_bytes(numcodecs.Pickle().encode(MakesFolder(tmp_path / "ran")))
    refusal(store, f"'data/img' cannot be read: its codec '{codec}'.*omit=")
    check_rows(everything(datasets.read(store, omit="obs/img")), "state")
    assert not (tmp_path / "ran").exists()


def test_a_stores_rewards_are_no_observation(tmp_path):
    done = np.isin(np.arange(40), ENDS)
    arrays = {"state": WHOLE.state, "action": WHOLE.action, "reward": WHOLE.state[:, 0], "done": done}
    steps = everything(datasets.read(robots.zarr_store(tmp_path, DEMOS, arrays)))
    assert list(steps.obs) == ["state"] and list(steps.extras) == ["done"] and not steps.terminated.any()
    equal(steps.reward, WHOLE.state[:, 0])


def test_ends_that_do_not_fit_the_arrays(tmp_path):
    store = robots.zarr_store(tmp_path, DEMOS)
    robots.save_zarr_array(store / "meta/episode_ends", ENDS, rows=50)
    refusal(store, "ends at row 39, but the arrays have 40")
    robots.save_zarr_array(store / "meta/episode_ends", ENDS[::-1] + 1, rows=50)
    refusal(store, "expected rising row numbers")
    robots.save_zarr_array(store / "meta/episode_ends", np.array([10.5, 40]), rows=50)
    refusal(store, "expected rising row numbers")


@pytest.mark.parametrize("compress", [False, True])
def test_aloha_has_a_file_for_each_episode(compress, chunking, tmp_path):
    dataset = datasets.read(robots.aloha(tmp_path / "task", DEMOS, compress))
    check_rows(steps := everything(dataset), "qpos")
    same_frames(steps.obs["images"]["top"], WHOLE.frames)
    assert dataset.format == "aloha" and steps.extras is None
    assert datasets.read(tmp_path / "task/episode_10.hdf5", omit="obs/images/top").num_steps == 2


@pytest.mark.parametrize("compress", [False, True])
def test_channels_says_in_which_order_aloha_stored_the_colours(compress, tmp_path):
    swapped = [demo._replace(frames=demo.frames[..., ::-1]) for demo in DEMOS[:2]]
    folder, order = robots.aloha(tmp_path / "task", swapped, compress), "rgb" if compress else "bgr"
    same_frames(datasets.read(folder, channels=order)[0].obs["images"]["top"], DEMOS[0].frames)
    assert main(["convert", str(folder), str(tmp_path / "out"), "--channels", order]) == 0
    same_frames(rb.load(tmp_path / "out").contents().obs["images"]["top"], WHOLE.frames[:5])
    notes = [finding.options for finding in datasets.read(folder).report() if finding.kind == "channels"]
    assert notes == [{"channels": "rgb"}] * compress
    refusal(robots.zarr_store(tmp_path / "store", DEMOS), "channels= applies to aloha", channels=order)


def test_mobile_alohas_base_action_is_pointed_out(tmp_path):
    dataset = datasets.read(robots.aloha(tmp_path / "task", DEMOS[:2], base_action=np.negative))
    (note,) = [finding for finding in dataset.report() if finding.kind == "keys"]
    equal(dataset[0].extras["base_action"], -DEMOS[0].action)
    equal(datasets.read(dataset, **note.options)[0].action["base_action"], -DEMOS[0].action)


@pytest.mark.parametrize("write", [robots.maniskill, robots.imitation_npz, robots.imitation_arrow])
def test_formats_that_keep_the_final_observation(write, chunking, tmp_path):
    steps = everything(datasets.read(write(tmp_path / "a", play())))
    for got, expected in zip(steps[:6], steps_of(play())[:6], strict=True):
        equal(got, expected, strict=True)


def test_maniskill_without_observations_offers_the_simulators_state(tmp_path):
    path = robots.maniskill(tmp_path / "a.h5", play(), lambda group: group | {"obs": {}})
    (tmp_path / "a.json").write_text('{"env_info": {"env_id": "PickCube-v1"}}')
    refusal(path, "no observations.*obs_key='env_states'")
    dataset = datasets.read(tmp_path, obs_key="env_states")
    equal(everything(dataset).next_obs["actors"]["cube"], 2 * steps_of(play()).next_obs)
    assert dataset.metadata["env_info"]["env_id"] == "PickCube-v1"


def test_maniskills_run_of_terminations_does_not_split_an_episode(tmp_path):
    path = robots.maniskill(tmp_path / "a", play([5]), lambda g: g | {"terminated": np.arange(5) > 1})
    (episode,) = datasets.read(path)
    assert episode.terminated.tolist() == [False] * 4 + [True]
    equal(episode.extras["env_states/actors/cube"], 2 * episode.obs)


def test_data_larger_than_memory_is_refused_with_the_options_that_help(monkeypatch, tmp_path):
    folder = robots.lerobot(tmp_path, DEMOS)
    monkeypatch.setattr(memory, "machine_memory", lambda: 100_000)
    with pytest.raises(
        ValueError, match=r"\d bytes.*image_size=.*omit=\['obs/images.top'\].*compress=.*folder="
    ):
        rb.ReplayBuffer.from_dataset(folder, video="decoded")
    assert len(rb.ReplayBuffer.from_dataset(folder, video="decoded", image_size=(8, 8))) == 40


def test_a_compressed_buffer_is_not_refused_for_its_decoded_size(monkeypatch, tmp_path):
    frames = np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None, None, None], (200, 240, 320, 3))
    arrays = {"observations": frames, "actions": np.zeros(200), "dones": np.arange(200) % 50 == 49}
    monkeypatch.setattr(memory, "machine_memory", lambda: frames.nbytes // 2)
    with pytest.raises(ValueError, match="compress=True"):
        rb.ReplayBuffer.from_dataset(arrays)
    buffer = rb.ReplayBuffer.from_dataset(arrays, compress=True)
    equal(buffer.get(buffer.ids()[::20], gamma=1).obs, frames[::20])


def test_convert_compresses_a_checkpoint_without_loss(capsys, tmp_path):
    folder = robots.lerobot(tmp_path / "set", DEMOS, camera="image")
    for name, flags in (("plain", []), ("small", ["--compress"])):
        assert main(["convert", str(folder), str(tmp_path / name), *flags]) == 0
    equal(rb.load(tmp_path / "small").contents().obs["images.top"], WHOLE.frames)
    plain, small = (checkpoint.summary(tmp_path / name)["bytes"] for name in ("plain", "small"))
    assert small < plain / 4
    assert main(["convert", str(folder), str(tmp_path / "a.hdf5"), "--compress"]) == 2


def home_made(steps):
    return dict(
        zip(("states", "actions", "rewards", "next_states", "dones", "timeouts"), steps, strict=False)
    )


def one_of_each(folder):
    few = DEMOS[:3]
    return [
        robots.lerobot(folder / "v2", few, 2),
        robots.lerobot(folder / "v3", few),
        robots.lerobot(folder / "uneven", few, times=np.arange(11) * 100 + 200 * (np.arange(11) > 2)),
        robots.lerobot(folder / "images", few, camera="image"),
        robots.zarr_store(folder / "zarr", few),
        zipped(folder / "zarr"),
        robots.recording(folder / "recording", few),
        robots.aloha(folder / "aloha", few, compress=True),
        robots.maniskill(folder / "maniskill", play([3, 4])),
        robots.imitation_npz(folder / "imitation", play([3, 4])),
        robots.imitation_arrow(folder / "arrow", play([3, 4])),
        save_npz(folder / "flat", home_made(steps_of(play([3, 4])))),
    ]


def fuzz_all(paths):
    return {path.name: fuzz(path) for path in paths}


def skip_damage(paths):
    """Remove or cut each file in turn. What is then read must be the episodes that it says it is."""
    partly_read = 0
    for path in paths:
        sound = datasets.read(path)
        expected = list(sound)
        for victim, size in itertools.product([p for p in path.rglob("*") if p.is_file()], (None, -9)):
            content = victim.read_bytes()
            victim.unlink() if size is None else victim.write_bytes(content[:size])
            try:
                dataset = datasets.read(path, missing="skip")
                for number, episode in zip(dataset.episode_numbers, dataset, strict=True):
                    np.testing.assert_equal(episode.obs, expected[number].obs)
                    equal(episode.action, expected[number].action)
                partly_read += len(dataset) < len(sound)
            except ValueError as error:
                assert str(error).startswith(str(path))
            victim.write_bytes(content)
    return partly_read


def test_skipping_damage_never_gives_an_episode_anothers_rows_or_frames(tmp_path):
    same_lengths = demos([3] * 7)
    paths = [robots.lerobot(tmp_path / str(n), same_lengths, version) for n, version in enumerate((2, 3, 3))]
    shutil.rmtree(paths[2] / "meta/episodes")
    paths += [robots.zarr_store(tmp_path / "zarr", DEMOS[:3]), robots.recording(tmp_path / "real", DEMOS[:3])]
    assert run_limited(skip_damage, paths, cpu_seconds=90) > 50


def test_damaged_files_are_read_or_refused_by_name(tmp_path):
    refused = run_limited(fuzz_all, one_of_each(tmp_path), cpu_seconds=90)
    assert min(refused.values()) >= 10, refused


def fuzz_descriptions(paths):
    """Put a value of another kind in each place of each JSON description, which flipped bytes seldom do."""
    odd = itertools.cycle([None, -1, 10**30, "{0}", [], [0, 10**9], {}, 1.5, [[1]], True, 0])
    tried = 0

    def changed(node):
        for key in (
            list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        ):
            for value in [next(odd), next(odd), *changed(node[key])]:
                (copy := node.copy())[key] = value
                yield copy

    for folder, name in paths:
        sound = (folder / name).read_text()
        for described in changed(json.loads(sound)):
            (folder / name).write_text(json.dumps(described))
            tried += 1
            try:
                dataset = datasets.read(folder)
                assert len(everything(dataset).reward) == dataset.num_steps
            except ValueError as error:
                assert str(error).startswith(str(folder)) and "MemoryError" not in str(error), described
        (folder / name).write_text(sound)
    return tried


def test_odd_descriptions_are_read_or_refused_by_name(tmp_path):
    folder, store = robots.lerobot(tmp_path / "a", DEMOS[:1], 2), robots.zarr_store(tmp_path / "b", DEMOS[:1])
    paths = [(folder, "meta/info.json"), (store, "data/img/.zarray"), (store, "meta/episode_ends/.zarray")]
    assert run_limited(fuzz_descriptions, paths, cpu_seconds=60) > 100


def test_every_command_works_on_every_format(capsys, tmp_path):
    def run(*words):
        return main([*map(str, words), "--json"]), json.loads(capsys.readouterr().out)

    for number, path in enumerate(one_of_each(tmp_path)):
        status, facts = run("inspect", path)
        assert status == 0 and facts["steps"] in (11, 7), path
        assert run("audit", path)[0] == run("verify", path)[0] == 0, path
        for name in (f"out{number}", f"out{number}.hdf5"):
            assert run("convert", path, tmp_path / name)[0] == 0, path
        stored, exported = rb.load(tmp_path / f"out{number}"), datasets.read(tmp_path / name)
        equal(stored.contents().action, everything(exported).action)
        assert len(stored) == facts["steps"]


def test_the_command_takes_the_new_options_and_spells_refusals_as_flags(capsys, tmp_path):
    folder, out = robots.lerobot(tmp_path / "set", DEMOS), tmp_path / "out"
    flags = "--keys obs=images.top,,action=state --episodes 2-3,5 --image-size 8x12 --last-row drop"
    assert main(["convert", str(folder), str(out), *flags.split()]) == 0
    stored, rows = rb.load(out).contents(), np.r_[5:10, 11:13, 15:16]
    same_frames(stored.obs["images.top"], WHOLE.frames[rows, :8, :12])
    equal(stored.action, WHOLE.state[rows])
    for bad in (
        "--keys state",
        "--keys obz=a",
        "--episodes 3-1",
        "--episodes 0-99999999999",
        "--image-size 8",
    ):
        assert main(["inspect", str(folder), *bad.split()]) == 2
    shutil.rmtree(folder / "videos")
    assert main(["inspect", str(folder)]) == 3
    assert "read with --omit obs/images.top." in capsys.readouterr().err


def test_the_plot_shows_frames_from_all_of_the_first_episode(capsys, tmp_path):
    folder = robots.lerobot(tmp_path / "set", DEMOS[:2], camera="image")
    assert main(["inspect", str(folder), "--plot", str(tmp_path / "plot.png")]) == 0
    assert robots.TASKS[1] in capsys.readouterr().out
    pixels = (imread(tmp_path / "plot.png")[..., :3] * 255).round()
    areas = [int((pixels == frame[0, 0]).all(axis=2).sum()) for frame in WHOLE.frames[:5]]
    assert min(areas[:4]) > 5000 and areas[4] == 0


@pytest.mark.parametrize("format", ["lerobot", "zarr", "aloha"])
def test_an_array_that_may_hold_the_rewards_is_never_passed_over(format, tmp_path):
    ones, path = np.ones(len(WHOLE.action)), tmp_path / "set"
    if format == "lerobot":
        robots.lerobot(path, DEMOS, camera=None, edit=lambda own: own | {"env_reward": ones[own["index"]]})
    elif format == "zarr":
        robots.zarr_store(path, DEMOS, {"state": WHOLE.state, "action": WHOLE.action, "env_reward": ones})
    else:
        robots.aloha(path, DEMOS, env_reward=lambda action: ones[: len(action)])
    shown = str(refusal(path, "cannot tell whether its rewards are in 'env_reward'")).split(" or ")
    sums = [datasets.read(path, **robots.pasted(each, "keys")).returns.sum() for each in shown]
    assert sums == [len(ones), 0]
