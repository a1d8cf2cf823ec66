"""What the first release left in stores and exports, spelled out. Later releases must go on knowing it."""

import json

import h5py
import numpy as np
from gymnasium import spaces

from replaystore.store import Store
from replaystore.store.offline import import_source, merge
from tests.store.offline import files

TABLE = b"episode,obs,action,reward,terminated\nb,0.5,0,1,0\na,2.5,1,2,1\nb,1.5,1,3,1\nc,3.5,0,4,1\n"
DIGEST, COUNTER = "7b7ebeadde357dcb", "import-10c9a6bc215d6070"


def test_an_import_that_the_first_release_began_is_finished_and_not_repeated(tmp_path):
    (source := tmp_path / "a.csv").write_bytes(TABLE)
    with Store(tmp_path / "store", spaces.Box(0, 9, (1,)), spaces.Discrete(2)) as store:
        tags = {"origin_episode": "b", "origin": str(source), "origin_digest": DIGEST}
        store.append_episode([[0.5], [1.5], [1.5]], [0, 1], [1, 3], tags=tags, counter=COUNTER)
        assert [import_source(source, store, max_episode_steps=9, columns={"obs": "obs"}).added for _ in "ab"] == [2, 0]
        assert [episode.tags for episode in store.episodes()] == [tags | {"origin_episode": name} for name in "bac"]


def test_a_merge_knows_what_the_first_release_copied(tmp_path):
    episodes, both = (
        files.known((2, "terminated"), (3, "terminated")),
        (spaces.Box(0, 2, (3,)), spaces.Box(-2, 2, (2,))),
    )
    with Store(tmp_path / "source", *both) as source, Store(tmp_path / "store", *both) as store:
        for episode in episodes:
            source.append_episode(*episode)
        name = source.uuid.replace("-", "")[:16]
        store.append_episode(*episodes[0], tags={"merged_from": f"{name}:0:2"})
        assert merge([source], store).added == 3
        assert store.episodes()[1].tags == {"merged_from": f"{name}:1:3"}


SPACES = json.dumps(
    {
        "observation_space": {"type": "Box", "dtype": "float32", "shape": [1], "low": [0], "high": [9]},
        "action_space": {"type": "Discrete", "dtype": "int64", "shape": [], "n": 5, "start": 0},
        "extra_spaces": {"done": {"type": "Box", "dtype": "float32", "shape": [], "low": 0, "high": 7}},
        "extra_names": {"infos/done": "done"},
    }
)
NOTE = '{"tags": {"run": "a"}, "seed": 7, "group": "g", "has_final_observation": true, "ending": "interrupted"}'
STEPS = {"actions": np.array([1, 0]), "rewards": np.array([1.0, 2.0]), "infos/done": np.float32([3, 4])}
OBSERVATIONS = np.float32([[1], [2], [3]])


def check_notes(imported, source):
    (episode,), _ = imported(source)
    assert imported.spaces == (spaces.Box(0, 9, (1,)), spaces.Discrete(5))
    assert (episode.tags["run"], episode.seed, episode.group, episode.ending) == ("a", 7, "g", "interrupted")
    assert (episode.observations.tolist(), episode.extras["done"].tolist()) == ([[1], [2], [3]], [3, 4])


def test_the_notes_of_a_flat_export(tmp_path, imported):
    notes = {"spaces": SPACES, "episodes": NOTE + "\n"}
    notes = {name: np.frombuffer(text.encode(), np.uint8) for name, text in notes.items()}
    notes |= {"episode_ends": np.array([2]), "episode_offsets": np.array([len(NOTE) + 1])}
    arrays = STEPS | {"observations": OBSERVATIONS[:-1], "next_observations": OBSERVATIONS[1:], "timeouts": [0, 1]}
    arrays |= {f"metadata/replaystore/{name}": note for name, note in notes.items()}
    check_notes(imported, files.hdf5(tmp_path / "a", arrays))


def test_the_notes_of_a_parquet_export(tmp_path, imported):
    columns = STEPS | {"eps_id": [4, 4], "obs": OBSERVATIONS[:-1], "new_obs": OBSERVATIONS[1:]}
    table = files.table(columns | {"replaystore": [NOTE, None]}).replace_schema_metadata({"replaystore": SPACES})
    check_notes(imported, files.parquet(tmp_path / "a", table))


def test_the_notes_of_a_minari_export(tmp_path, imported):
    (data := tmp_path / "a" / "data").mkdir(parents=True)
    stated = {name: json.dumps(json.loads(SPACES)[name]) for name in ("observation_space", "action_space")}
    (data / "metadata.json").write_text(json.dumps(stated | {"replaystore": SPACES}))
    arrays = STEPS | {"observations": OBSERVATIONS, "truncations": [False, True]}
    files.hdf5(data / "main_data.hdf5", {f"episode_0/{name}": array for name, array in arrays.items()})
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file["episode_0"].attrs["replaystore"] = NOTE
    check_notes(imported, tmp_path / "a")
