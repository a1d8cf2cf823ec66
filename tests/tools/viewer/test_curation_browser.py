"""Curating with `view --edit`, in headless Chromium."""

import contextlib
import json
import re
import shlex
import socket
import socketserver
import threading
from urllib.parse import urlsplit

import pytest

from replaystore.store import Store
from tests.tools import stores
from tests.tools.viewer.browsing import expect, serving


def held(path, name):
    with Store(path, readonly=True) as store:
        return {episode.id: episode.tags.get(name) for episode in store.episodes()}


def press_on(page, id, key):
    expect(page.get_by_role("heading", name=f"Episode {id}")).to_be_visible()
    expect(page.locator(".curator")).to_be_visible()
    page.keyboard.press(key)


@pytest.mark.slow
def test_going_through_episodes_by_keyboard_and_exporting_the_rest(viewing, vectors, cli, tmp_path, monkeypatch):
    with viewing(vectors, "episodes/0?where=not tags.quality", "--edit") as page:
        bar = page.locator("#marks")
        for id, key in enumerate("x1x2"):
            press_on(page, id, key)
        press_on(page, 4, "u")
        expect(bar).to_contain_text("Undone: Tagged episode 3 quality=bad.")
        press_on(page, 3, "t")
        page.keyboard.type("too [x1] dark\n")
        expect(page.get_by_role("button", name="too [x1] dark")).to_have_attribute("aria-pressed", "true")
        for id, key in ((3, "]"), (4, "x"), (5, "3")):
            press_on(page, id, key)
        expect(bar).to_contain_text("That was the last of this list.")
        assert held(vectors, "quality") == {0: None, 1: "good", 2: None, 3: None, 4: None, 5: None}
        assert [id for id, value in held(vectors, "too [x1] dark").items() if value] == [3, 5]

        page.reload()
        bar.get_by_role("link", name="3 episodes marked for deletion").click()
        page.get_by_label("Mark episode 2 for deletion").click()
        bar.get_by_role("button", name="Delete 2 episodes…").click()
        page.keyboard.press("Enter")  # the focus is on Cancel
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert len(held(vectors, "run")) == 6
        bar.get_by_role("button", name="Delete 2 episodes…").click()
        page.get_by_role("button", name="Delete 2 episodes for good").click()
        expect(page.locator("tbody td:first-child")).to_have_text(["5", "3", "2", "1"])
        assert list(held(vectors, "run")) == [1, 2, 3, 5]

        for key in "jjx":
            page.keyboard.press(key)
        expect(bar).to_contain_text("1 episode marked")
        bar.get_by_role("button", name="Export the rest…").click()
        page.get_by_role("dialog", name="Export 3 episodes").get_by_label("Format").select_option("npz")
        monkeypatch.chdir(tmp_path)
        exported = cli(*shlex.split(page.locator(".command").text_content())[1:], "--json").json
        assert (exported["episodes"], exported["transitions"]) == (3, 4 + 5 + 8)


@contextlib.contextmanager
def forwarded(port):
    """Another port of loopback that leads to this one, as `ssh -L` makes."""

    def copy(source, target):
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 16):
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)

    def forward(near, *_):
        with socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=copy, args=(near, far), daemon=True).start()
            copy(far, near)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as tunnel:
        tunnel.daemon_threads = True
        threading.Thread(target=tunnel.serve_forever, daemon=True).start()
        try:
            yield tunnel.server_address[1]
        finally:
            tunnel.shutdown()


@pytest.mark.slow
def test_changing_all_that_match_through_a_forwarded_port(browser, vectors):
    with serving(vectors, "--edit") as url, forwarded(urlsplit(url).port) as port, browser.new_page() as page:
        page.goto(f"http://localhost:{port}/episodes?where=return>15&{urlsplit(url).query}")
        for button, typed, said in (
            ("Tag all 3", "run=c", "in place of 3 old values"),
            ("Untag all 3", "run", "Removed"),
        ):
            page.get_by_label("Tag", exact=True).fill(typed)
            page.get_by_role("button", name=button, exact=True).click()
            expect(page.locator(".said")).to_contain_text(said)
        assert list(held(vectors, "run").values()) == [*"aaa", None, None, None]
        page.get_by_role("button", name="Undo").click()
        expect(page.locator("tbody td:last-child")).to_have_text([*"ccc"])
        page.get_by_role("button", name="Mark all 3 for deletion").click()
        expect(page.locator("#marks")).to_contain_text("3 episodes marked")
        page.locator("#marks").get_by_role("button", name="Unmark all").click()
        expect(page.locator("#marks")).to_contain_text("No episode is marked")
        assert held(vectors, "marked_for_deletion") == dict.fromkeys(range(6))

        for key in "jxxx":  # faster than they are saved
            page.keyboard.press(key)
        expect(page.locator("#marks")).to_contain_text("3 episodes marked")
        page.locator("tbody a").first.click()
        page.route("**/api/tag", lambda route: route.abort())
        press_on(page, 5, "1")
        expect(page.locator(".said")).to_contain_text("may not be saved")
        expect(page.get_by_role("heading", name="Episode 5")).to_be_visible()


@pytest.mark.slow
def test_without_edit_the_page_offers_no_change(viewing, vectors):
    with viewing(vectors, "episodes") as page:
        methods = set()
        page.on("request", lambda request: methods.add(request.method))
        expect(page.get_by_text("start the viewer with --edit")).to_be_visible()
        page.locator("tbody a").first.click()
        expect(page.get_by_role("heading", name="Episode 5")).to_be_visible()
        expect(page.get_by_role("button", name=re.compile("Mark|Tag|Delete"))).to_have_count(0)
        for key in "x1]":
            page.keyboard.press(key)
        expect(page.get_by_role("heading", name="Episode 4")).to_be_visible()
        assert methods == {"GET"}


@pytest.mark.slow
def test_of_several_runs_only_the_chosen_one_is_changed(viewing, tmp_path):
    runs = [stores.run_folder(tmp_path / "grid" / name, [1]) for name in "ab"]
    with viewing(tmp_path / "grid", "episodes", "--edit") as page:
        page.get_by_label("Run", exact=True).select_option("1")
        page.locator("tbody a").first.click()
        press_on(page, 5, "x")
        page.get_by_role("link", name="1 episode marked for deletion").click()
        expect(page.locator("tbody td:first-child")).to_have_text(["5"])
        assert [held(run / "store", "marked_for_deletion")[5] for run in runs] == [None, True]
        page.get_by_label("Run", exact=True).select_option("0")
        expect(page.locator("#marks")).to_have_text(re.compile("^No episode is marked"))


@pytest.mark.slow
def test_nothing_overtakes_a_change_that_is_being_saved(viewing, vectors):
    with viewing(vectors, "episodes/0", "--edit") as page:
        warns_of_leaving, waiting = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))", []
        page.route("**/api/tag", lambda route: waiting.append(route), times=1)
        press_on(page, 0, "x")
        page.get_by_role("button", name="Export all…").click()
        expect(page.locator(".said")).to_have_text("Saving…")
        assert page.evaluate(warns_of_leaving)
        waiting[0].continue_()
        expect(page.get_by_role("dialog")).to_contain_text("Export 5 episodes")
        assert not page.evaluate(warns_of_leaving)
        page.keyboard.press("Escape")

        page.route("**/api/undo", lambda route: route.abort(), times=1)
        page.get_by_role("button", name="Undo").click()
        expect(page.locator(".said")).to_contain_text("may not be saved")
        page.get_by_role("button", name="Undo").click()
        expect(page.locator(".said")).to_have_text("Undone: Marked episode 0.")


@pytest.mark.slow
def test_an_offline_run_shows_its_input_and_offers_no_change(viewing, vectors, cli, tmp_path):
    cli("export", vectors, tmp_path / "data.npz", "--where", "id < 3")
    config = {"algorithm": "bc", "input": str(tmp_path / "data.npz"), "steps": 1, "run_dir": str(tmp_path / "grid/a")}
    (tmp_path / "bc.yaml").write_text(json.dumps(config))
    assert cli("train", tmp_path / "bc.yaml").code == 0
    stores.run_folder(tmp_path / "grid" / "b", [1])
    with viewing(tmp_path / "grid", "curves?run=1", "--edit") as page:
        expect(page.locator("#marks")).to_be_visible()
        page.get_by_role("row", name="grid/a").get_by_role("link", name="Episodes").click()
        expect(page.locator("tbody td:first-child")).to_have_text(["2", "1", "0"])
        expect(page.locator("#source")).to_contain_text("its input")
        expect(page.get_by_role("button", name=re.compile("Mark|Tag|Delete"))).to_have_count(0)
        expect(page.get_by_text("start the viewer with --edit")).to_be_hidden()
