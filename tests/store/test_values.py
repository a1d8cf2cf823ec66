import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import from_dtype

from replaystore.store import InvalidError, Store
from replaystore.store.spaces import flatten, leaves, unflatten
from replaystore.store.values import cast
from tests.store.streams import assert_sound

IMAGE = Box(0, 255, (36, 32, 3), np.uint8)
SPACES = {
    "scalar": Box(-1, 1, (), np.float16),
    "bounds": Box(np.array([-np.inf, 0.1]), np.array([2.0, np.inf]), dtype=np.float64),
    "three bytes": Box(0, 255, (3,), np.uint8),
    "small grid": Box(0, 255, (4, 4), np.uint8),
    "image": IMAGE,
    "flags": Box(0, 1, (5,), np.bool_),
    "wide integers": Box(0, 2**64 - 1, (2,), np.uint64),
    "offset": Discrete(5, start=-2),
    "choices": MultiDiscrete([[2, 3], [4, 5]], np.int16),
    "bits": MultiBinary((2, 3)),
    "nested": Dict(
        [
            ("zebra", Tuple([Discrete(2), Dict([("b", IMAGE), ("a", MultiBinary(3))]), Tuple([])])),
            ("../Odd key", Box(-1, 1, (2,))),
            ("zebra.0", Discrete(3)),
            ("apple", Dict()),
        ]
    ),
}
TYPES = ["bool", "uint8", "int8", "int32", "uint64", "int64", "float16", "float32", "float64"]


def noise(space, rng, count):
    """Any bits at all, NaNs with payloads included."""

    def leaf(shape, dtype):
        content = rng.integers(0, 2 if dtype == np.bool_ else 256, (count, *shape, dtype.itemsize), np.uint8)
        return content.view(dtype)[..., 0]

    return [leaf(part.shape, part.dtype) for part in leaves(space)]


def bits(parts):
    return [(part.dtype, part.shape, part.tobytes()) for part in parts]


@pytest.mark.parametrize("name", SPACES)
def test_every_space_comes_back_bit_for_bit(path, name):
    space, rng = SPACES[name], np.random.default_rng(0)
    observations, actions, extras = noise(space, rng, 4), noise(space, rng, 3), noise(space, rng, 3)

    def at(parts, t):
        return unflatten(space, [part[t] for part in parts])

    with Store(path, space, space, extras={"more": space}) as store:
        writer = store.writer()
        writer.reset(at(observations, 0))
        for t in range(3):
            writer.step(at(actions, t), at(observations, t + 1), 0, False, False, {"more": at(extras, t)})
        store.append_episode(at(observations, ...), at(actions, ...), [0] * 3, extras={"more": at(extras, ...)})
    with Store(path, space, space, readonly=True) as store:
        assert repr(store.observation_space) == repr(store.extra_spaces["more"]) == repr(space)
        for episode in (store.episode(0), store.episode(1)):
            assert bits(flatten(space, episode.observations)) == bits(observations)
            assert bits(flatten(space, episode.actions)) == bits(actions)
            assert bits(flatten(space, episode.extras["more"])) == bits(extras)
    assert_sound(path)
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]


def test_key_order_is_kept_and_values_go_by_key(path):
    space = Dict([("z", Discrete(9)), ("a", Discrete(9))])
    with Store(path, space, Discrete(2)) as store:
        store.append_episode({"a": [1, 2], "z": [3, 4]}, [0], [0])
        with pytest.raises(InvalidError, match=r"obs must be a dict with the keys \['z', 'a'\]"):
            store.writer().reset({"a": 1})
        with pytest.raises(InvalidError, match=r"obs\['z'\] holds 0.5"):
            store.writer().reset({"a": 1, "z": 0.5})
    observations = Store(path, Dict(dict(space.spaces)), Discrete(2)).episode(0).observations
    assert [(key, values.tolist()) for key, values in observations.items()] == [("z", [3, 4]), ("a", [1, 2])]


@pytest.mark.parametrize("extras", [None, {}, {"logp": 0.5, "other": 1}, {"logp": [1, 2]}])
def test_extras_must_be_given_as_declared(path, extras):
    with Store(path, Discrete(2), Discrete(2), extras={"logp": Box(-np.inf, 0, ())}) as store:
        writer = store.writer()
        writer.reset(0)
        with pytest.raises(InvalidError, match="logp"):
            writer.step(0, 1, 0, False, False, extras)
        assert len(store) == 0


def test_nesting_has_a_limit(path):
    space = Discrete(2)
    for _ in range(40):
        space = Tuple([space])
    with pytest.raises(InvalidError, match="32 deep"):
        Store(path, space, Discrete(2))


@pytest.mark.parametrize("codec", ["raw", "lz4", "zstd"])
def test_codecs(path, codec):
    values = np.repeat(np.arange(201, dtype=np.float32), 1000).reshape(201, 1000)
    with Store(path, Box(0, 200, (1000,)), Discrete(2), capacity=200, codecs={"obs": codec}) as store:
        store.append_episode(values, [0] * 200, [0] * 200)
        assert np.array_equal(store.episode(0).observations, values)
        on_disk, plain = store.disk_usage()["obs"]
        assert plain == values.nbytes and (on_disk < plain / 4) == (codec != "raw")


@settings(max_examples=400)
@example(np.int64(-(2**63)), "float16")  # it overflows, and comes back as it was
@given(st.sampled_from(TYPES).flatmap(lambda name: from_dtype(np.dtype(name))), st.sampled_from(TYPES))
def test_a_cast_keeps_the_value_or_is_refused(value, name):
    with np.errstate(all="ignore"):
        converted = np.array(value).astype(name)
    exact = converted.item() == value.item() or (np.isnan(converted) and np.isnan(value))  # Python compares exactly
    rounded = (value.dtype, name) == (np.float64, "float32") and np.isfinite(converted)
    if exact or rounded:
        assert cast(value, (), np.dtype(name), "x").tobytes() == converted.tobytes()
    else:
        with pytest.raises(InvalidError, match="x holds"):
            cast(value, (), np.dtype(name), "x")


@pytest.mark.parametrize(
    ("value", "name"), [(256, "uint8"), (-1, "uint64"), (1e39, "float32"), (2**24 + 1, "float32"), (2**70, "int64")]
)
def test_casts_that_would_change_a_value(value, name):
    with pytest.raises(InvalidError):
        cast(value, (), np.dtype(name), "x")


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("form", [list, np.array, lambda rows: tuple(zip(*rows, strict=True))])
def test_an_episode_of_tuples_is_never_transposed(path, steps, form):
    hand = Tuple([Discrete(99)] * 3)
    rows = [(t, 10 + t, 20 + t) for t in range(steps + 1)]
    with Store(path, hand, hand) as store:
        episode = store.episode(store.append_episode(form(rows), form(rows[1:]), [0] * steps))
    assert list(zip(*episode.observations, strict=True)) == rows
    assert list(zip(*episode.actions, strict=True)) == rows[1:]


def test_an_episode_may_be_a_list_of_dicts_or_a_dict_of_lists(path):
    space = Dict([(np.str_("pair"), Tuple([Discrete(9), Discrete(9)]))])
    with Store(path, space, Discrete(2), extras={"value": Discrete(9)}) as store:
        store.append_episode([{"pair": (1, 2)}, {"pair": (3, 4)}], [0], [0], extras=[{"value": 5}])
        store.append_episode({"pair": [(1, 2), (3, 4)]}, [0], [0], extras={"value": [5]})
        for episode in map(store.episode, (0, 1)):
            assert np.array_equal(episode.observations["pair"], [[1, 3], [2, 4]])
            assert episode.extras["value"].tolist() == [5]
        with pytest.raises(InvalidError, match="pair"):
            store.append_episode([{"pair": (1, 2)}, {"pear": (3, 4)}], [0], [0], extras=[{"value": 5}])


@pytest.mark.parametrize(("n", "other"), [(3, [3]), ([3], 3)])
def test_bits_come_back_as_they_were_spelled(path, n, other):
    Store(path, MultiBinary(n), Discrete(2)).close()
    with Store(path, MultiBinary(other), Discrete(2)) as store:
        assert store.observation_space == MultiBinary(n)


def test_undeclared_extras_are_refused_whatever_they_are(path):
    with Store(path, Discrete(2), Discrete(2)) as store:
        writer = store.writer()
        writer.reset(0)
        for extras in (np.zeros(2), 0.0, {"logp": 0.0}):
            with pytest.raises(InvalidError, match="no extras"):
                writer.step(0, 0, 0, False, False, extras)
        writer.step(0, 0, 0, False, False, {})
        assert len(store) == 1
