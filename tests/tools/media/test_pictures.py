"""plot and render, checked by decoding the files that they write."""

from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from replaystore.store import Store
from tests.tools import stores

av = pytest.importorskip("av")
Image = pytest.importorskip("PIL.Image")
ImageSequence = pytest.importorskip("PIL.ImageSequence")
Figure = pytest.importorskip("matplotlib.figure").Figure


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")


@pytest.fixture
def drawn(monkeypatch):
    """The points of each line of the last saved figure, by its panel's title."""
    panels, save = {}, Figure.savefig

    def spy(figure, *arguments, **options):
        panels.update(
            {axes.get_title("left"): [line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes}
        )
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", spy)
    return panels


def gif_frames(path):
    with Image.open(path) as gif:
        return np.stack([np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)])


def test_returns_over_time(cli, vectors, drawn):
    assert cli("plot", "vectors", "--where", "id > 2", "--smooth", 2, "--json").json == {"path": "plot.png"}
    assert drawn == {"vectors": [[[3, 18], [4, 23], [5, 34]], [[3, 18], [4, 28], [5, 40]]]}
    with Image.open("plot.png") as picture:
        assert picture.format == "PNG"


def test_a_tag_is_missed_once_and_only_if_no_source_has_it(cli, vectors):
    with Store("untagged", Discrete(2), Discrete(2)) as store:
        store.append_episode([0, 1], [0], [0])
    for sources in (["vectors", "untagged"], ["untagged", "vectors"]):
        for tag, warnings in (("run", 0), ("rn", 1)):
            result = cli("plot", *sources, "--where", f'tags.{tag} != "a"')
            assert (result.code, result.err.count("No episode has the tag")) == (0, warnings)


def test_an_episodes_traces(cli, vectors, drawn):
    stores.prioritize(vectors, "td", {(1, 2): 9.0})
    assert cli("plot", vectors, "--episode", 1, "-o", "new/traces.svg").code == 0
    assert list(drawn) == ["reward", "priority (td)", "action", "obs"]
    assert drawn["action"][0] == [[0, 0], [1, 1], [2, 2], [3, 0]]
    np.testing.assert_allclose(drawn["priority (td)"][0], [[0, 1], [1, 1], [2, 9], [3, 1]], rtol=1e-6)
    assert "Episode 1: 4 steps, return 4, truncated" in ElementTree.parse("new/traces.svg").getroot().itertext()


def test_learning_curves_of_a_folder_of_runs(cli, tmp_path, drawn):
    stores.run_folder(tmp_path / "grid" / "$a^$ <b>", [5, 7])
    stores.run_folder(tmp_path / "grid" / "other", [None, 9])
    assert cli("plot", "grid", "-o", "curves.svg").code == 0
    assert drawn == {"episode_reward_mean": [[[1000, 5], [2000, 7]], [[2000, 9]]]}
    assert "grid/$a^$ <b>" in ElementTree.parse("curves.svg").getroot().itertext()
    assert "Did you mean 'learner/loss'" in cli("plot", "grid", "--metric", "learner.loss").err


def test_values_that_blew_up_are_marked(cli, vectors, drawn):
    with Store(vectors) as store:
        store.append_episode(np.zeros((5, 2), np.float32), [0] * 4, [1, 1.7e308, -1.7e308, np.nan])
    assert cli("plot", vectors, "--episode", 6, "-o", "plot.svg").code == 0
    assert [t for t, _ in drawn["reward"][1]] == [1, 2, 3]


def test_a_run_with_no_metrics_yet_shows_its_returns(cli, tmp_path):
    assert "the returns of 6 episodes" in cli("plot", stores.run_folder(tmp_path / "run", [])).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plot", "-o", "kept.jpg"], ".png or .svg"),
        (["plot", "-o", "kept.png", "--where", "id > 9"], "No episode matches"),
        (["plot", "-o", "kept.png", "--metric", "loss"], "run folders"),
        (["render", 0, "-o", "kept.gif"], "--env"),
        (["render", 0, "-o", "kept.gif", "--env", "CartPole-v1"], "the environment takes Discrete(2)"),
        (["render", 0, "-o", "kept.gif", "--env", "CartPol-v1"], "CartPole"),
        (["render", 0, "-o", "kept.gif", "--env", "CartPole-v1", "--env-config", "g=1"], "JSON object"),
    ],
)
def test_a_refusal_leaves_an_older_file_as_it_was(cli, vectors, tmp_path, arguments, message):
    kept = tmp_path / arguments[arguments.index("-o") + 1]
    kept.write_text("older")
    assert message in cli(arguments[0], vectors, *arguments[1:]).err
    assert kept.read_text() == "older" and set(tmp_path.iterdir()) == {vectors, kept}


def test_an_output_that_cannot_be_written_is_named(cli, vectors):
    assert "Cannot write vectors/zarr.json/a.png" in cli("plot", vectors, "-o", "vectors/zarr.json/a.png").err


def test_a_gif_of_stored_frames_is_exact(cli, robot):
    assert cli("render", robot, 1, "--start", 2, "--json").json == {"path": "episode-1.gif", "frames": 9}
    np.testing.assert_array_equal(gif_frames("episode-1.gif"), [stores.camera(t) for t in range(2, 11)])


def test_an_mp4_of_frames_with_odd_sides(cli, robot):
    assert cli("render", robot, 0, "-o", "robot.mp4", "--fps", 12, "--scale", 3).code == 0
    with av.open("robot.mp4") as video:
        assert video.streams.video[0].average_rate == 12
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()])
    assert frames.shape == (11, 76, 100, 3)
    np.testing.assert_allclose(frames.mean(axis=(1, 2)), [stores.camera(t)[0, 0] for t in range(11)], atol=6)


_GREY = np.arange(12 * 16, dtype=np.uint8).reshape(12, 16)
_COLOUR = np.stack([_GREY, 255 - _GREY, _GREY // 2], axis=-1)


@pytest.mark.parametrize(
    ("frame", "high", "expected"),
    [
        pytest.param(_GREY, 255, _GREY, id="grey"),
        pytest.param(np.stack([_GREY * 0] * 3 + [_GREY]), 255, _GREY, id="stack"),
        pytest.param(np.moveaxis(_COLOUR, -1, 0), 255, _COLOUR, id="channels first"),
        pytest.param(np.dstack([_COLOUR, np.full_like(_GREY, 255)]), 255, _COLOUR, id="alpha"),
        pytest.param(np.stack([_COLOUR * 0, _COLOUR]), 255, _COLOUR, id="colour stack"),
        pytest.param(_COLOUR / np.float32(255), 1, _COLOUR, id="floats"),
    ],
)
def test_layouts_of_frames(cli, frame, high, expected):
    with Store("store", Box(0, high, frame.shape, frame.dtype), Discrete(2)) as store:
        store.append_episode(np.stack([frame, frame * 0]), [0], [0])
    assert cli("render", "store", 0).code == 0
    assert (gif_frames("episode-0.gif")[0] == expected.reshape(12, 16, -1)).all()


@pytest.mark.parametrize(
    ("dtype", "high", "unit", "odd"),
    [
        pytest.param(np.uint16, 65535, 1, 0, id="millimetres with a hole"),
        pytest.param(np.uint16, 65535, 1, 65535, id="millimetres out of reach"),
        pytest.param(np.float32, np.inf, 1e-3, 1e4, id="metres with a far pixel"),
        pytest.param(np.float32, 1e5, 1e-3, np.nan, id="metres with NaN"),
        pytest.param(np.float32, 1, 1e-5, 0, id="a sliver of 0 to 1"),
    ],
)
def test_depth_has_one_range_for_the_episode_and_a_scale(cli, dtype, high, unit, odd):
    frames = np.stack([np.tile(np.arange(near, near + 401, 4), (10, 1)) * unit for near in (600, 700)]).astype(dtype)
    frames[:, 0, 0] = odd
    with Store("store", Box(0, high, frames.shape[1:], dtype), Discrete(2)) as store:
        store.append_episode(frames, [0], [0])
    assert cli("render", "store", 0, "--json").json["range"] == pytest.approx([600 * unit, 1100 * unit])
    near, far = gif_frames("episode-0.gif").astype(int)
    assert len(np.unique(near[5], axis=0)) > 50
    assert np.abs(near[5, 25:] - far[5, :-25]).max() < 10  # a GIF has few colours
    bar, labels = near[12], near[17:]
    assert np.abs(bar[[0, -1]] - [near[5, 0], far[5, -1]]).max() < 10 and labels.max() > 200


def test_a_video_has_the_episodes_own_rate(cli, robot):
    with Store(robot) as store:
        store.tag([0], {"fps": 12})
    assert cli("render", robot, 0, "-o", "robot.mp4").code == 0
    with av.open("robot.mp4") as video:
        assert video.streams.video[0].average_rate == 12


def test_a_replay_draws_what_the_environment_drew(cli):
    pytest.importorskip("pygame")
    pictures = stores.cartpole("store")
    assert cli("render", "store", 0, "--env", "CartPole-v1", "--start", 5).code == 0
    errors = [[np.abs(frame.astype(int) - each).sum() for each in pictures] for frame in gif_frames("episode-0.gif")]
    assert np.argmin(errors, axis=1).tolist() == [5, 6, 7]


def test_a_replay_that_strays_is_refused_unless_forced(cli):
    pytest.importorskip("pygame")
    heavy = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    heavy.unwrapped.force_mag = 3
    stores.played("store", heavy, 0, 2)
    assert "differs from the store at step 1" in cli("render", "store", 0, "--env", "CartPole-v1").err
    assert cli("render", "store", 0, "--env", "CartPole-v1", "--force", "--json").json["frames"] == 3
    stores.cartpole("store", seed=None)
    assert "no recorded seed" in cli("render", "store", 1, "--env", "CartPole-v1").err
