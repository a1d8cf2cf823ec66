"""The page of one episode, in headless Chromium."""

import base64
import io
import json
import re
import signal
import subprocess
import sys
import urllib.request

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from replaystore.sampler import Sampler
from replaystore.store import Record, Store
from tests.tools import stores
from tests.tools.viewer.browsing import expect
from tests.tools.viewer.robots import JOINTS, TASK, arm

Image = pytest.importorskip("PIL.Image")


def shown_frame(page, index=0):
    address = (
        page.locator(".pictures img")
        .nth(index)
        .evaluate(
            """image => {
            const canvas = document.createElement("canvas");
            [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
            canvas.getContext("2d").drawImage(image, 0, 0);
            return canvas.toDataURL();
        }"""
        )
    )
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB"))


BLUE, ORANGE, RED = "3b7ddd", "e8871e", "c2362f"
SCREEN = {"viewport": {"width": 1280, "height": 800}}


def chart_of(page, name):
    chart = page.locator(".trace.card", has=page.get_by_role("heading", name=name, exact=True)).first
    chart.evaluate("chart => chart.scrollIntoView({ block: 'end' })")
    expect(chart.locator(".cursor")).to_have_attribute("style", re.compile("left"))
    return chart


def painted(chart, colour):
    """Where on the screen the chart has this colour, as rows of x and y."""
    canvas = chart.locator("canvas")
    address, box = canvas.evaluate("canvas => canvas.toDataURL()"), canvas.bounding_box()
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2])))).astype(int)
    matches = (np.abs(pixels[..., :3] - list(bytes.fromhex(colour))).max(-1) < 16) & (pixels[..., 3] > 80)
    return np.argwhere(matches)[:, ::-1] + np.array([box["x"], box["y"]])


def expect_step(page, step):
    """The label, the scrubber and the address agree."""
    expect(page.locator("#position strong")).to_have_text(f"{step:,}")
    expect(page.get_by_label("Step", exact=True)).to_have_value(str(step))
    expect(page).to_have_url(re.compile(rf"[?&]t={step}(&|$)"))


@pytest.mark.slow
def test_a_robot_reads_at_a_glance(viewing, tmp_path):
    with viewing(arm(tmp_path / "arm"), "episodes/0?t=19", **SCREEN) as page:
        expect_step(page, 19)
        expect(page.locator("figcaption")).to_have_text(["obs.images.front", "obs.images.wrist", "obs.images.depth"])
        assert len({round(image.bounding_box()["y"]) for image in page.locator(".pictures img").all()}) == 1
        for part in (page.locator(".instruction", has_text=TASK), page.locator(".controls"), page.locator("#values")):
            expect(part).to_be_in_viewport(ratio=1)
        expect(page.locator("#values")).to_contain_text("info.phasereach")
        expect(page.locator(".scale").last).to_have_text("6001,100")
        page.keyboard.press("ArrowRight")
        expect_step(page, 20)
        expect(page.locator("#values")).to_contain_text("info.phaseplace")
        assert (shown_frame(page, 0) == 20).all() and (shown_frame(page, 1) == 235).all()
        assert len(np.unique(shown_frame(page, 2)[10], axis=0)) == 32
        page.locator(".screen").last.hover(position={"x": 2, "y": 100})
        expect(page.locator(".pixel").last).to_contain_text(", 0] 650")

        action = chart_of(page, "action")
        expect(action.locator(".key tr")).to_have_text([f"{JOINTS[2]}2.21", "lift1.21", "pan0.21"])
        action.locator("summary").press("Enter")
        action.get_by_label("obs.state").press(" ")
        action.get_by_role("button", name="lift").press("Enter")
        page.keyboard.press("+")
        expect(page).to_have_url(re.compile("over%3Aaction=obs.state&off%3Aaction=lift&from=15&to=25"))
        page.reload()
        action = chart_of(page, "action")
        expect(action.locator(".key tr").last).to_have_text("pan0.210.2")
        assert len(painted(action, BLUE)) > 500 and not len(painted(action, ORANGE))
        action.locator(".pointer").hover()
        expect(action.locator(".tip")).to_have_text(
            f"step 20{JOINTS[2]}2.21obs.state {JOINTS[2]}2.2pan0.21obs.state pan0.2"
        )
        page.keyboard.press("]")
        expect(page).to_have_url(re.compile(r"/episodes/1\?over%3Aaction=obs.state&off%3Aaction=lift$"))


@pytest.mark.slow
def test_playback_keeps_the_episodes_rate_by_the_clock(viewing, tmp_path):
    with viewing(arm(tmp_path / "arm"), "episodes/0?t=0") as page:
        expect_step(page, 0)
        expect(page.get_by_label("Speed").locator("option:checked")).to_have_text("1\xd7 · 20 steps/s")
        page.evaluate("() => { window.now = 0; performance.now = () => window.now; }")
        page.keyboard.press(" ")
        page.evaluate("now = 510")
        expect_step(page, 10)
        page.get_by_label("Speed").select_option("2")
        page.evaluate("now = 1020")
        expect_step(page, 30)
        page.evaluate("now = 9000")
        expect(page.locator("#position")).to_have_text("final observation, 40 of 40")
        expect(page.get_by_role("button", name="Play")).to_be_visible()


@pytest.mark.slow
def test_the_pointer_means_one_step_of_a_long_trace(viewing, tmp_path):
    steps, random = np.arange(100_000), np.random.default_rng(0)
    observations = random.integers(-900, 900, (100_001, 2)).astype(np.float32)
    rewards = np.where(steps == 61_337, 0.99999, np.where(steps == 20_011, np.nan, 0))
    with Store(tmp_path / "long", *stores.VECTOR_SPACES) as store:
        store.append_episode(observations, steps % 3, rewards)
    with viewing(store.path, "episodes/0", **SCREEN) as page:
        expect(page.locator(".stage")).to_contain_text("--env NAME")
        seen = chart_of(page, "obs")
        seen.locator(".pointer").hover()
        expect(seen.locator(".tip")).to_be_visible()
        title, _, first, _, second = seen.locator(".tip > *").all_inner_texts()
        step = int(title.removeprefix("step ").replace(",", ""))
        assert abs(step - 50_000) < 1000 and [float(first), float(second)] == observations[step].tolist()

        reward = chart_of(page, "reward")
        (cross, y), (spike, _) = painted(reward, RED).mean(axis=0), painted(reward, BLUE)[0]
        for x, step, value in (cross, 20_011, "NaN"), (spike, 61_337, "0.99999"):
            page.mouse.move(x + 2, y)
            expect(reward.locator(".tip")).to_have_text(f"step {step:,}reward{value}")
            page.mouse.click(x + 2, y)
            expect_step(page, step)
        assert reward.locator(".cursor").bounding_box()["x"] == pytest.approx(x, abs=3)

        page.mouse.move(x - 50, y)
        page.mouse.down()
        page.mouse.move(x + 50, y, steps=2)
        page.mouse.up()
        expect(page).to_have_url(re.compile(r"t=61337&from=5\d{4}&to=[67]\d{4}$"))
        page.mouse.dblclick(x - 200, y)
        expect(page).to_have_url(re.compile(r"\?t=61337$"))
        expect_step(page, 61_337)

        page.keyboard.press("Shift+ArrowLeft")
        page.get_by_role("link", name="Episodes", exact=True).click()
        page.go_back()
        expect_step(page, 61_327)
        page.get_by_label("Exact").check()
        page.locator("h1").click()
        page.keyboard.press("Shift+ArrowRight")
        expect(page.locator("#values")).to_contain_text("reward0.99999")


@pytest.mark.slow
def test_eviction_and_a_dropped_connection_are_told(viewing, tmp_path):
    with Store(tmp_path / "store", *stores.VECTOR_SPACES, capacity=1000) as store:
        writer = store.writer()
        writer.reset([0, 0])
        for t in range(1, 1051):
            writer.step(0, [0, t / 2], 0, t == 1050, False)
        with viewing(store.path, "episodes/0?t=3&from=0&to=10&speed=0.1") as page:
            notice, play = page.locator(".notice"), page.locator(".play")
            expect(notice).to_contain_text("Step 3 has been evicted")
            expect_step(page, 50)
            expect(page).to_have_url(re.compile(r"\?t=50&speed=0.1$"))

            play.click()
            stores.append_counting(store, 1, 500)
            expect(notice).to_contain_text("went on to step 550")
            expect(page.locator(".facts")).to_contain_text("the first 550 evicted")
            expect(page.locator("#zoom")).to_have_text("steps 550 to 1,050")

            page.context.set_offline(True)
            expect(notice).to_contain_text("The connection to the viewer was lost")
            expect(play).to_have_text("Play")
            expect_step(page, stopped := int(re.search(r"step (\d+)", notice.inner_text())[1]))
            page.context.set_offline(False)
            page.keyboard.press("ArrowRight")
            expect_step(page, stopped + 1)
            expect(notice).to_be_hidden()

            play.click()
            stores.append_counting(store, 2, 600)
            expect(notice).to_contain_text("Episode 0 has been evicted or deleted")
            expect(page.locator(".facts")).to_have_text("no longer in the store")
            expect(play).to_have_text("Play")
            expect_step(page, int(re.search(r"step (\d+)", notice.inner_text())[1]))


@pytest.mark.slow
def test_all_can_be_reached_and_read_on_a_narrow_screen(viewing, tmp_path):
    cameras = {f"camera{index}": np.zeros((3, 8, 8, 3), np.uint8) for index in range(5)}
    stacks = np.broadcast_to(np.uint8([10, 20, 30, 40, 50])[:, None, None], (3, 5, 8, 9))
    matrices = np.arange(3 * 112, dtype=np.float32).reshape(3, 14, 8)
    others = {"matrix": Box(0, 999, (14, 8)), "stack": Box(0, 255, (5, 8, 9), np.uint8)}
    space = Dict({name: Box(0, 255, (8, 8, 3), np.uint8) for name in cameras} | others)
    extras = {f"count{index}": np.full(2, 2**60 + index) for index in range(30)}
    written = ["山田\u3000太郎", "می\u200cخندم", "👩\u200d🔬"]
    tags = {f"tag{index}": value for index, value in enumerate([*written, *range(37)])} | {"origin": "/long" * 30}
    with Store(tmp_path / "a", space, Discrete(2), extras=dict.fromkeys(extras, Box(0, 2**62, (), np.int64))) as store:
        store.append_episode(cameras | {"matrix": matrices, "stack": stacks}, [0, 1], [0, 0], extras=extras, tags=tags)
    for index in range(5):
        stores.prioritize(store.path, f"set{index}", {})
    with viewing(store.path, "episodes/0?t=1", viewport={"width": 400, "height": 800}) as page:
        expect(page.locator(".pictures img")).to_have_count(7)
        page.get_by_label("Layer of obs.stack").select_option("1")
        expect(page.get_by_alt_text("obs.stack")).to_have_attribute("src", re.compile("layer=1"))
        assert (shown_frame(page, 5) == 20).all()
        expect(page.locator("#values")).to_contain_text(f"extras.count29{2**60 + 29}")
        for name in ("priority (set4)", "extras.count29"):
            assert len(painted(chart_of(page, name), BLUE)) > 100
        matrix = chart_of(page, "obs.matrix")
        matrix.get_by_label("Dimensions").select_option(label="[13, 0] to [13, 7]")
        expect(matrix.locator(".key tr").last).to_have_text("[13, 7]223")
        shown = page.locator("aside").text_content()
        assert all(text in shown for text in [*tags, *written])
        assert page.evaluate("document.documentElement.scrollWidth") <= 400

        with Store(store.path) as store:
            store.add_column("score", Box(0, 9, ()))
            expect(page.locator("#values")).to_contain_text("added.score0not written")
            store.write_column("score", Sampler(store, keys=["id"]).all()["id"], np.array([3, 4], np.float32))
        expect(page.locator("#values")).to_contain_text("added.score4")
        assert np.ptp(painted(chart_of(page, "added.score"), BLUE)[:, 1]) > 50


@pytest.mark.slow
def test_sigterm_ends_a_viewer_that_has_replayed(tmp_path):
    pytest.importorskip("pygame")
    stores.cartpole(tmp_path / "store")
    command = ["-m", "replaystore.tools", "view", tmp_path / "store", "--env", "CartPole-v1", "--port", "0", "--json"]
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"].replace("?", "api/episodes/0/frames/1?")
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
                assert Image.open(response).size == (600, 400)
            server.terminate()
            assert server.wait(60) == -signal.SIGTERM
        finally:
            server.kill()


@pytest.mark.slow
def test_text_stays_text(viewing, tmp_path):
    with viewing(stores.talking(tmp_path / "talking"), "episodes/0") as page:
        expect(page.locator(".words")).to_have_text([stores.SAID.replace("\x1b", "\\x1b"), "two\nlines"])


@pytest.mark.slow
def test_atari_frames_reach_the_screen_unchanged(viewing, tmp_path):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    with (
        gymnasium.make("ALE/Pong-v5") as env,
        Store(tmp_path / "pong", env.observation_space, env.action_space) as store,
    ):
        recorded = Record(env, store)
        frames = [recorded.reset(seed=0)[0], *(recorded.step(2)[0] for _ in range(30))]
    with viewing(store.path, "episodes/0?t=30") as page:
        expect(page.locator("#position")).to_contain_text("30 of 30")
        page.keyboard.press("Shift+ArrowLeft")
        expect(page.locator("#position")).to_have_text("step 20 of 30")
        np.testing.assert_array_equal(shown_frame(page), frames[20])
        assert (frames[20] != frames[30]).any()
