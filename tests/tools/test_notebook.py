from xml.etree import ElementTree

import pytest

from replaystore.store import Store
from tests.tools import stores


def table_of(shown):
    page = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
    return [[cell.text for cell in row] for row in page.iter("tr")]


def test_a_store_and_an_episode_say_what_they_hold(robot):
    with Store(robot) as store:
        assert "20 transitions" in repr(store)
        assert ["transitions", "20"] in table_of(store)
        assert "'camera': uint8[11, 25, 33, 3]" in repr(store.episode(0))
        assert "total_reward=22.5" in repr(store.episode(0))
        assert table_of(store.episodes())[2][-1] == str({"note": stores.MARKUP, stores.MARKUP: 1})


def test_a_long_list_shows_its_ends(vectors):
    with Store(vectors) as store:
        for id in range(6, 30):
            stores.append_counting(store, id, 1)
        episodes = store.episodes()
    assert [row[0] for row in table_of(episodes)] == ["id", *"01234", "...", "25", "26", "27", "28", "29"]
    assert repr(episodes).splitlines()[5] == " ... 20 more,"


def test_episodes_as_a_dataframe(vectors):
    pytest.importorskip("pandas")
    with Store(vectors) as store:
        stores.append_counting(store, 6, 1, seed=2**64 - 1)
        stores.append_counting(store, 7, 1)
        frame = store.episodes()[1:].to_dataframe()
    assert frame.groupby("tags.run")["total_reward"].sum().to_dict() == {"a": 14, "b": 86}
    assert frame["seed"].tolist()[-2:] == [2**64 - 1, None]
