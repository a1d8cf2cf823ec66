"""Pages that a reader types through: their files are saved, and their `console` blocks go to one shell, line by line.

A `py` or `yaml` block is a file if its first line is a comment with the file's name. The lines below a command must be
in its output, in order, except that numbers and spacing may differ, and that `...` stands for anything.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from tests.test_manual import PAGES

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?"


class Shell:
    def __init__(self, folder):
        self.screen, self.seen = folder / "screen.txt", 0
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "REPLAYSTORE_CACHE": str(folder / "cache"), "COLUMNS": "120"}
        with self.screen.open("a") as screen:
            pipes = {"stdin": subprocess.PIPE, "stdout": screen, "stderr": screen}
            handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
            self.bash = subprocess.Popen(["bash"], cwd=folder, env=env, text=True, start_new_session=True, **pipes)
            signal.signal(signal.SIGINT, handler)
        self.type("trap : INT")  # as in a terminal, Ctrl-C ends the command and not the shell

    def wait_for(self, pattern):
        deadline = time.monotonic() + 600
        while not (found := re.search(pattern, output := self.screen.read_text()[self.seen :])):
            assert time.monotonic() < deadline and self.bash.poll() is None, output
            time.sleep(0.05)
        return found

    def type(self, command):
        """The command's output. A server is visited at the address that it prints, and then gets its Ctrl-C."""
        print(f'{command}\necho "[status $?]"', file=self.bash.stdin, flush=True)
        if url := self.wait_for(r"\[status \d+\]|(http://127\.0\.0\.1:\S+)\s+until\s+Ctrl-C")[1]:
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
            with browser.open(url, timeout=60) as page:
                assert b"<html" in page.read()
            os.killpg(self.bash.pid, signal.SIGINT)
        end = self.wait_for(r"\[status (\d+)\]")
        self.seen += end.end()
        assert end[1] == "0" or (url and end[1] == "130"), (command, end.string)
        return end.string[: end.start()]

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.bash.pid, signal.SIGKILL)
        self.bash.communicate()


def shows(output, shown):
    def plain(text):
        return " ".join(re.sub(NUMBER, "0", text).split())

    pieces = [plain(piece) for line in shown.splitlines() for piece in line.split("...")]
    return re.search(".*".join(map(re.escape, filter(None, pieces))), plain(output)) is not None


def type_through(page, folder):
    """Each command of the page, with what it printed."""
    typed = []
    with contextlib.closing(Shell(folder)) as shell:
        for language, block in BLOCK.findall(page.read_text()):
            if language in ("py", "yaml") and (name := re.match(r"# (\w+\.\w+)\n", block)):
                (folder / name[1]).write_text(block)
            elif language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
                    output = shell.type(command)
                    assert shows(output, shown), f"$ {command}\n{output}"
                    typed.append((command, output))
    return typed


def test_shown_output_may_differ_only_in_numbers_and_spacing():
    output = "Restored the run.\nsteps   12,000  return -3.5\nFinished."
    assert shows(output, "Restored ...\nsteps 5 return 20\n")
    assert not shows(output, "Resumed the run.\n")
    assert not shows(output, "Finished.\nRestored the run.\n")


@pytest.mark.parametrize("number", ["17.5", "-3", "1,200", "1,200.25", "1e-05", "2.5e+06"])
def test_a_comma_after_a_number_is_no_part_of_it(number):
    assert shows(f"median {number}, max 71", "median 20, max 71")
    assert not shows(f"median {number} max 71", "median 20, max 71")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda p: p.name)
def test_a_page_can_be_typed_through(page, tmp_path):
    assert type_through(page, tmp_path)
