import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import Autoreset, FrameStackObservation, TimeLimit, TransformObservation

from replaystore.store import InvalidError, Record, StateError, Store


class Counter(gymnasium.Env):
    """Observations count up through all episodes, in one array that is changed in place."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, length):
        self.length, self.seeds, self.obs = length, [], np.full(1, -1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        self.t = 0
        self.obs += 1
        return self.obs, {}

    def step(self, action):
        action[...] = -1
        self.t += 1
        self.obs += 1
        return self.obs, 0.1 * self.t, self.t == self.length, False, {}


@pytest.fixture
def store(path):
    with Store(path, Counter.observation_space, Counter.action_space) as store:
        yield store


def recorded(store, key=...):
    episodes = [store.episode(info.id) for info in store.episodes()]
    return [(episode.observations[key].ravel().tolist(), episode.ending) for episode in episodes]


def test_a_single_environment(store):
    env = Record(TimeLimit(inner := Counter(99), 3), store, {"run": "a"})
    assert isinstance(env, gymnasium.Wrapper) and isinstance(env, Record)
    for seed in (5, None):
        env.reset(seed=seed)
        for t in range(3 if seed else 1):
            env.step(np.full(1, t, np.float32))
    env.close()
    assert recorded(store) == [([0, 1, 2, 3], "truncated"), ([4, 5], "interrupted")]
    assert [episode.seed for episode in store.episodes()] == inner.seeds == [5, None]
    first = store.episode(0)
    assert first.actions.ravel().tolist() == [0, 1, 2] and first.tags == {"run": "a"}
    assert first.rewards.tolist() == [0.1, 0.1 * 2, 0.1 * 3]


def test_a_single_environment_that_resets_itself(store):
    env = Record(TimeLimit(Autoreset(Counter(2)), 99), store)
    env.reset()
    for _ in range(7):
        env.step(np.zeros(1, np.float32))
    assert recorded(store) == [([0, 1, 2], "terminated"), ([3, 4, 5], "terminated"), ([6, 7], "open")]


def test_a_step_past_the_end_is_refused(store):
    env = Record(Counter(1), store)
    env.reset()
    env.step(np.zeros(1, np.float32))
    with pytest.raises(StateError, match="reset"):
        env.step(np.zeros(1, np.float32))
    assert len(store) == 1


def test_a_refused_step_is_not_bridged(store):
    env = Record(Counter(9), store)
    env.reset()
    env.step(np.zeros(1, np.float32))
    with pytest.raises(InvalidError, match="action"):
        env.step(np.zeros(2, np.float32))
    with pytest.raises(StateError, match="reset"):
        env.step(np.zeros(1, np.float32))
    assert recorded(store) == [([0, 1], "interrupted")]


def run_vector(env, mode, steps):
    env.reset(seed=10)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(np.ones((2, 1), np.float32))
        if mode is AutoresetMode.DISABLED and (ended := terminated | truncated).any():
            env.reset(options={"reset_mask": ended})
    env.close()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_the_same_episodes(path, mode, nested):
    def make(env):
        space = Dict({"x": env.observation_space}) if nested else env.observation_space
        return TransformObservation(env, lambda obs: {"x": obs.copy()} if nested else obs.copy(), space)

    makers = [lambda: make(Counter(2)), lambda: make(TimeLimit(Counter(99), 3))]
    env = SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
    with Store(path, env.single_observation_space, env.single_action_space) as store:
        run_vector(Record(env, store), mode, 12)
        found = recorded(store, "x" if nested else ...)
        for length, ending in ((2, "terminated"), (3, "truncated")):
            episodes = [observations for observations, how in found if how == ending]
            count = 12 // (length + (mode is AutoresetMode.NEXT_STEP))
            assert episodes == np.arange(count * (length + 1)).reshape(count, -1).tolist()
        assert {how for _, how in found} == {"terminated", "truncated"}
        assert [episode.seed for episode in store.episodes()] == [10, 11] + [None] * (len(found) - 2)
        assert all((store.episode(info.id).actions == 1).all() for info in store.episodes())


@pytest.mark.parametrize("how", ["sync", "async", "vector_entry_point"])
def test_recorded_cartpole_episodes_obey_its_physics(path, how):
    env, single = gymnasium.make_vec("CartPole-v1", 3, how), gymnasium.make("CartPole-v1").unwrapped
    with Store(path, env.single_observation_space, env.single_action_space) as store:
        env = Record(env, store)
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(80):
            env.step(env.action_space.sample())
        env.close()
        assert len(store.episodes()) > 6
        for episode in (store.episode(info.id) for info in store.episodes()):
            first, _ = single.reset(seed=episode.seed)
            assert episode.seed is None or np.array_equal(first, episode.observations[0])
            for t, action in enumerate(episode.actions):
                single.state = episode.observations[t].astype(np.float64)
                reached, _, terminated, _, _ = single.step(action)
                assert np.allclose(reached, episode.observations[t + 1], atol=1e-5)
            assert terminated == (episode.ending == "terminated")


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_only_the_newest_frame_of_a_stack_is_kept(store, mode):
    def make():
        env = Counter(3)
        return FrameStackObservation(TransformObservation(env, np.copy, env.observation_space), 4)

    if mode is None:
        env = Record(make(), store, frame_stack=4)
        assert env.reset()[0].shape == (4, 1)
        for _ in range(3):
            env.step(np.ones(1, np.float32))
    else:
        run_vector(Record(SyncVectorEnv([make, make], autoreset_mode=mode), store, frame_stack=4), mode, 3)
    assert recorded(store) == [([0, 1, 2, 3], "terminated")] * (1 if mode is None else 2)


def test_what_does_not_fit_is_refused_at_once(store, tmp_path):
    with pytest.raises(InvalidError, match="observation space"):
        Record(gymnasium.make("CartPole-v1"), store)
    with pytest.raises(InvalidError, match="space of one frame"):
        Record(Counter(1), store, frame_stack=4)
    with pytest.raises(InvalidError, match="Gymnasium environment"):
        Record("CartPole-v1", store)
    spaces = Counter.observation_space, Counter.action_space
    with (
        Store(tmp_path / "b", *spaces, extras={"x": Discrete(2)}) as other,
        pytest.raises(InvalidError, match="extras"),
    ):
        Record(Counter(1), other)


def test_a_refused_reset_joins_no_episodes(path):
    env = Counter(9)
    with Store(path, env.observation_space, env.action_space) as store:
        env = Record(env, store)
        env.reset()
        env.step(np.zeros(1, np.float32))
        with pytest.raises(InvalidError, match="seed"):
            env.reset(seed=-1)
        with pytest.raises(StateError, match="reset"):
            env.step(np.zeros(1, np.float32))
        assert [(episode.length, episode.ending) for episode in store.episodes()] == [(1, "interrupted")]


def test_a_vector_step_that_raises_halfway_skips_no_observation(path):
    envs = SyncVectorEnv([lambda: Counter(9), lambda: Counter(1)], autoreset_mode=AutoresetMode.DISABLED)
    with Store(path, envs.single_observation_space, envs.single_action_space) as store:
        envs, actions = Record(envs, store), np.zeros((2, 1), np.float32)
        envs.reset()
        envs.step(actions)
        with pytest.raises(AssertionError):  # the second one has ended, and the first steps before that is noticed
            envs.step(actions)
        envs.reset(options={"reset_mask": np.array([False, True])})
        with pytest.raises(StateError, match="reset"):
            envs.step(actions)
        assert store.episode(0).observations.ravel().tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gymnasium_accepts_a_recorded_environment(path):
    env = gymnasium.make("CartPole-v1")
    with Store(path, env.observation_space, env.action_space) as store:
        check_env(Record(env, store), skip_render_check=True)
        assert len(store)
    with pytest.raises(InvalidError, match="needs a store"):
        Record(env, path)
