"""A service's folder that each release wrote."""

import shutil

import numpy as np
import pytest
from released import recipes
from support import Model, assert_same, stack

import replaybank as rb


@pytest.mark.parametrize("release", recipes.RELEASES)
def test_a_released_service_folder_resumes_whole_among_system_files_and_goes_on(release, serve, tmp_path):
    folder = shutil.copytree(recipes.KEPT / release / "service", tmp_path / "service")
    (folder / "lost+found").mkdir()
    for clutter in ".nfs1", ".DS_Store", "shard-0/.DS_Store", "shard-1/buffer/.nfs1":
        (folder / clutter).touch()
    writes, models = recipes.service_writes(), []
    example = writes[0][0].example
    for _, steps, mask, priority in writes:
        models.append(Model(16, 2, example=example, sampler=recipes.PRIORITIZED))
        models[-1].extend(steps, mask, priority=priority)

    def check(service):
        entries = {int(entry.data.action): entry for model in models for entry in model.entries()}
        contents = service.contents()
        assert sorted(contents.action) == sorted(entries)
        stored = [entries[action] for action in contents.action]
        assert_same(contents, stack([entry.data for entry in stored]))
        assert service.priorities(service.ids()).tolist() == [entry.priority for entry in stored]
        batch = service.sample(64, gamma=0.5)
        assert_same(batch.next_obs, stack([entries[action].data.next_obs for action in batch.action]))

    with serve(rb.ReplayBuffer, **recipes.SERVICE, example=example, folder=folder) as service:
        check(service)
        for number, (source, *_) in enumerate(writes):
            writer = service.writer(number)
            steps, mask, _ = source.many([".T", "..", "-."])
            for target in writer, models[number]:
                target.extend(steps, mask, priority=np.full((3, 2), 9, np.float32))
            writer.flush()
        check(service)
    with serve(rb.ReplayBuffer, **recipes.SERVICE, example=example, folder=folder) as service:
        check(service)
