"""Findings and compared runs, in a browser."""

import shlex
import shutil

import numpy as np
import pytest

from replaystore.store import Store
from tests.tools import demonstrations, run_folders, stores
from tests.tools.viewer.browsing import click_point, expect
from tests.tools.viewer.clients import client_of


def lines(page, count):
    """The large chart's means, bands and marks, once it has this many means."""
    chart = page.locator(".main-curve .js-plotly-plot")
    expect(page.locator(".main-curve .legend .swatch")).to_have_count(count)
    expect(chart.locator(".trace").first).to_be_attached()
    traces = chart.evaluate("chart => chart.data")
    return (
        [trace["y"] for trace in traces if "customdata" in trace],
        [trace["y"] for trace in traces if "fill" in trace],
        {trace["name"]: trace["x"] for trace in traces if "name" in trace},
    )


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


@pytest.mark.slow
def test_a_grid_opens_as_means_with_bands_and_each_run_s_episodes_are_reached(viewing, tmp_path):
    with viewing(run_folders.grid(tmp_path / "grid"), "curves") as page:
        means, bands, marks = lines(page, 2)
        assert means == [[2, 4, pytest.approx(6)], [1, 2, 2]] and bands[1] == [0, 1, 1, 3, 3, 2, None]
        assert marks == {"resumed": [2000]}
        expect(card(page, "Settings").locator("th").nth(1)).to_have_text("lr")
        expect(page.locator(".alarms")).to_contain_text("b1 learner/loss is NaN or infinite, from step 2,000")
        expect(card(page, "learner/loss")).to_contain_text("not finite")
        expect(card(page, "Runs")).to_contain_text("3.0000001")
        page.get_by_role("row", name="a1").get_by_role("link", name="Episodes").click()
        expect(page.locator("main tbody tr")).to_have_count(5)


@pytest.mark.slow
def test_a_finding_opens_just_its_episodes_and_gives_a_command_that_works(
    viewing, cli, tmp_path, tmp_path_factory, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cli("tag", demonstrations.write(tmp_path / "it's a store"), 0, "marked_for_deletion=true")
    with viewing("it's a store", "") as page:
        suspects = page.locator(".finding", has_text="All suspects")
        suspects.get_by_role("button", name="Filter for").press("Enter")
        suspects.get_by_role("button", name="Export without these").click()
        page.get_by_role("dialog").get_by_label("Format").select_option("npz")
        monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
        assert cli(*shlex.split(page.locator(".command").text_content())[1:], "--json").json["episodes"] == 14
        page.keyboard.press("Escape")
        page.locator(".finding", has_text="Duplicates").get_by_role("link", name="2 episodes").click()
        expect(page.locator("main tbody tr a[href^='/episodes/']")).to_have_text(["5", "20"])


@pytest.mark.slow
def test_the_keyboard_works_the_comparison_and_the_address_keeps_it(viewing, tmp_path):
    with viewing(run_folders.grid(tmp_path / "grid"), "curves") as page:
        lines(page, 2)
        page.get_by_label("Draw lr=0.1").press("Space")
        lines(page, 1)
        expect(page.get_by_label("Draw lr=0.1")).to_be_focused()
        page.keyboard.press("ArrowLeft")
        page.get_by_role("button", name="learner/loss").press("Enter")
        page.wait_for_url("**metric=learner*")
        page.reload()
        means, _, marks = lines(page, 1)
        assert means == [[1, 0.5, pytest.approx(1 / 3)]] and marks == {"not finite": [2000]}
        expect(page.get_by_label("Values at step")).to_have_value("2000")
        expect(page.get_by_role("row", name="b0")).to_contain_text("0.5")
        expect(page.get_by_role("row", name="b1")).to_contain_text("NaN")
        expect(page.locator(".main-curve")).to_contain_text("some seeds are missing")
        page.get_by_label("Log scale").check()
        click_point(page, page.locator(".main-curve .js-plotly-plot"), 0)
        expect(page.get_by_label("Values at step")).to_have_value("1000")


@pytest.mark.slow
def test_live_runs_new_trials_and_a_replaced_run_are_followed(viewing, tmp_path):
    first = run_folders.write(tmp_path / "grid" / "a", [])  # which has no store either
    with viewing(tmp_path / "grid", "curves", viewport={"width": 400, "height": 800}) as page:
        expect(page.get_by_text("Nothing is logged yet")).to_be_visible()
        run_folders.log(first, "metrics.jsonl", {"steps": 1, "episode_reward_mean": 4, stores.MARKUP: 1})
        assert lines(page, 1)[0] == [[4]]
        run_folders.write(tmp_path / "grid" / "b", [7], lr=stores.MARKUP, episodes=3)
        expect(page.get_by_role("row", name="grid/b")).to_contain_text("7")
        shutil.rmtree(first)
        run_folders.log(run_folders.write(first, [8, 9]), "events.jsonl", {"event": "diverged", "steps": 2100})
        expect(page.locator(".alarms")).to_contain_text("Diverged at step 2,100")
        expect(page.get_by_role("row", name="grid/a")).to_contain_text("9")
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        page.get_by_role("row", name="grid/b").get_by_role("link", name="Episodes").click()
        expect(page.locator("main tbody tr")).to_have_count(3)


@pytest.mark.slow
def test_every_setting_and_metric_of_a_large_grid_can_be_reached(viewing, tmp_path):
    for number in range(10):
        run = run_folders.write(tmp_path / f"{number}", [number], lr=number)
        run_folders.log(run, "metrics.jsonl", {"steps": 2000} | {f"m{each:02}": each for each in range(14)})
    with viewing(tmp_path / "0", "curves", *(tmp_path / f"{number}" for number in range(1, 10))) as page:
        assert lines(page, 8)[0] == [[number] for number in range(2, 10)]
        page.get_by_label("Draw lr=0").check()
        expect(page.locator(".main-curve .legend .swatch")).to_have_count(9)
        page.get_by_role("button", name="Show more").click()
        expect(page.get_by_role("heading", name="m13")).to_be_visible()


@pytest.mark.slow
def test_thousands_of_scattered_episodes_open_from_a_finding(viewing, tmp_path):
    random, amount = np.random.default_rng(0), 12_000
    rewards = np.where(random.random(amount) < 0.3, np.nan, 0)
    with Store(tmp_path / "store", *stores.VECTOR_SPACES) as store:
        writer, observations = store.vector_writer(amount), random.random((amount, 2), np.float32)
        writer.reset(observations)
        writer.step(np.zeros(amount, int), observations, rewards, np.ones(amount, bool), np.zeros(amount, bool))
    with viewing(store.path, "") as page:
        page.get_by_role("button", name="Filter for").click()
        page.get_by_role("link", name="Open the rest").click()
        expect(page.locator("main")).to_contain_text(f"{(rewards == 0).sum():,} of 12,000")


@pytest.mark.slow
def test_findings_follow_a_live_store_and_a_time_limit_links_to_its_episodes(viewing, tmp_path):
    with Store(tmp_path / "store", *stores.VECTOR_SPACES) as store:
        for id, length in enumerate([120, 150, 170]):
            stores.append_counting(store, id, length)
        with viewing(store.path, "") as page:
            expect(page.locator(".findings")).to_contain_text("None in 3 ended episodes")
            for id in range(3, 40):
                stores.append_counting(store, id, 200)
            expect(page.locator(".finding")).to_contain_text("37 of 40 terminations fall at length 200")
            page.locator(".finding").get_by_role("link", name="37 episodes").click()
            expect(page.locator("main tbody tr")).to_have_count(37)


def test_findings_come_in_steps_and_are_called_partial_until_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr("replaystore.tools.viewer.finding_routes.SECONDS_A_REQUEST", -1)
    client = client_of(demonstrations.write(tmp_path / "store", episodes=6))
    answers = [client.get("/api/findings").json for _ in range(14)]
    assert [answer["partial"] for answer in answers] == [True] * 12 + [False] * 2
    assert answers[-1]["suspects"]["where"] == "id in [3, 5]" != answers[0]["suspects"]["where"]
