import math
from types import SimpleNamespace

import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from replaystore.sampler import Sampler
from replaystore.store import InvalidError, Store
from replaystore.store.offline import export, merge
from replaystore.tools.analysis.filter_language import Filter
from replaystore.tools.analysis.selecting import sort_episodes


def episode(id, total_reward, ending, tags, seed=None):
    return SimpleNamespace(
        id=id, total_reward=total_reward, ending=ending, tags=tags, seed=seed, length=10 * id, first_step=0, group=None
    )


EPISODES = [
    episode(0, 50.0, "terminated", {"run": "a", "success": False, "level": 2}, seed=7),
    episode(1, 150.0, "truncated", {"run": "a", "success": True, "env": {"gravity": 9.8}, "level": "hard"}),
    episode(2, 200.0, "terminated", {"run": "b", "notes": ["odd", "slow"], "a b": 1, "env.id": 'say "hi"'}),
    episode(3, math.nan, "open", {}),
    episode(4, -3.5, "interrupted", {"run-id": 4, "level": 1}),
]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ('return > 100 and tags.run == "a"', [1]),
        ("return>100 AND tags.run='a'", [1]),
        ("tags.run == \u201cb\u201d", [2]),
        ("100 < total_reward <= 1.5e2", [1]),
        ("return < -3 || id == 0", [0, 4]),
        ("id == 0 or id == 1 and id == 2", [0]),
        ("(id == 0 or id == 1) and not id == 0", [1]),
        ("not not tags.success", [1]),
        ("tags.success == False", [0]),
        ("return == nan", [3]),
        ("return in [nan, 50]", [0, 3]),
        ("return > -inf", [0, 1, 2, 4]),
        ("ending == open", [3]),
        ('ending in ("open", "interrupted",)', [3, 4]),
        ("id not in [0, 1, 2]", [3, 4]),
        ("seed != null", [0]),
        ("tags.level > 1", [0]),
        ('tags.run != "a"', [2, 3, 4]),
        ("tags.env.gravity >= 9.8", [1]),
        (r'tags.env.id == "say \"hi\""', [2]),
        ('tags["a b"] == 1', [2]),
        ("tags.run-id == id", [4]),
        ('"odd" in tags.notes', [2]),
        ('tags.notes in ["odd"]', []),
        ('"level" in tags', [0, 1, 4]),
        ("length >= 1_0 and length < 30", [1, 2]),
    ],
)
def test_a_filter_picks_its_episodes(text, ids):
    assert [each.id for each in filter(Filter(text), EPISODES)] == ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a field or a value"),
        ("retrun > 1", "Did you mean return"),
        ('tag.run == "a"', "Did you mean tags.run"),
        ("tags.run == a", "Text goes in quotes"),
        ("return >", "character 9"),
        ("return", "expected a comparison"),
        ("5", "expected a comparison"),
        ('"return" > 5', "must be a field"),
        ('return > "5"', "is a number"),
        ('ending == "done"', "one of terminated"),
        ("return > 1,000", "found ','"),
        ("id in 3", "takes a list"),
        ('tags.run == "a', "never closed"),
        ("(id == 1", 'expected "\\)"'),
        ("id.real == 1", "no field"),
        ("print(1)", "no field"),
        ("(" * 51 + "id == 1" + ")" * 51, "more than 50 deep"),
        pytest.param("id == 1 or " * 20_000, "the limit is", id="too long"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InvalidError, match=message):
        Filter(text)


def test_long_filters_need_no_recursion():
    test = Filter("not " * 2000 + " or ".join(f"id == {id}" for id in range(4, 3000)))
    assert [each.id for each in filter(test, EPISODES)] == [4]


comparisons = st.builds(
    "{} {} {}".format,
    st.sampled_from(["id", "length", "total_reward"]),
    st.sampled_from(["==", "!=", "<", "<=", ">", ">="]),
    st.integers(-5, 50),
)
expressions = st.recursive(
    comparisons,
    lambda inner: st.builds(str.format, st.sampled_from(["{} and {}", "{} or {}", "not {}", "({})"]), inner, inner),
)


@given(expressions)
def test_logic_agrees_with_python(text):
    assert list(map(Filter(text), EPISODES)) == [eval(text, {}, vars(each)) for each in EPISODES]


@given(st.lists(st.sampled_from([*"()[],<=\"'. 1-", "id", "tags", ".run", "not", "in", "and", "nan", "ending"])))
def test_any_text_is_a_filter_or_a_refusal(pieces):
    try:
        test = Filter(" ".join(pieces))
    except InvalidError:
        return
    assert all(isinstance(test(each), bool) for each in EPISODES)


@pytest.mark.parametrize(
    ("field", "descending", "ids"),
    [("return", False, [4, 0, 1, 2, 3]), ("return", True, [2, 1, 0, 4, 3]), ("tags.level", False, [4, 0, 1, 2, 3])],
)
def test_sorting_puts_gaps_last(field, descending, ids):
    assert [each.id for each in sort_episodes(EPISODES, field, descending)] == ids


def test_python_warns_once_of_a_tag_that_no_episode_has(tmp_path, caplog):
    with Store(tmp_path / "takes", Discrete(2), Discrete(2)) as store:
        Sampler(store, where=Filter('tags.quality != "bad"'))  # with no episode, nothing can be said
        for tags in ({}, {}, {"quality": "bad"}):
            store.append_episode([0, 1], [0], [0], tags=tags)
        uses = (
            lambda where: Sampler(store, where=where).split_episodes([0.5, 0.5]),
            lambda where: store.stats(where=where),
            lambda where: export(store, tmp_path / "out.npz", where=where, overwrite=True),
            lambda where: merge([store], tmp_path / "merged", where=where),
        )
        for use in uses:
            use(Filter('tags.quality != "bad"'))
            mistyped = Filter('tags.qualty != "bad"')
            assert all(map(mistyped, store.episodes()))
            use(mistyped)
    assert [line for line in caplog.messages if "tag" in line] == ["No episode has the tag qualty."] * len(uses)
