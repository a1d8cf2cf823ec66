"""Running Ray where it can reach nothing: in a network namespace that has only loopback.

Left alone, Ray finds its address by way of a public DNS server and probes cloud metadata addresses, even with usage
statistics off. So whatever imports RLlib or starts Ray goes through `run_python` or `run_pytest`. By hand:

    python -m tests.isolation SCRIPT [ARGUMENT ...]
"""

import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
_MARK = "REPLAYSTORE_ISOLATED"
_SETTINGS = {
    _MARK: "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray swaps 127.0.0.1, even when it is given, for the address that leads to the DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # A forgotten `start_ray` must fail, not start Ray with its defaults.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "OMP_NUM_THREADS": "1",
}


@functools.cache
def _prefix():
    """The words that run a command in a new namespace, or None."""
    ip = shutil.which("ip", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if ip and shutil.which("unshare"):
        for user in ([], ["--map-root-user"]):
            prefix = ["unshare", *user, "--net", "sh", "-c", '"$0" link set lo up && exec "$@"', ip]
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return None


def is_isolated():
    return _MARK in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]


def start_ray(**options):
    """`ray.init`, for a script that `run_python` runs. End it with `ray.shutdown()`."""
    assert is_isolated(), "start Ray only under tests.isolation"
    import ray

    small = {"num_cpus": 2, "object_store_memory": 100 << 20}
    return ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, **{**small, **options})


def _run(arguments, env=None, **options):
    # Not under pytest's folders, because the paths of Ray's sockets must fit in 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # with one, Ray skips the probe
        kept = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        path = os.pathsep.join(filter(None, [str(ROOT), kept.get("PYTHONPATH")]))
        env = {**kept, **(env or {}), **_SETTINGS, "HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": path}
        return subprocess.run([*_prefix(), sys.executable, *map(str, arguments)], env=env, **options)


def run_python(*arguments, cwd=None, env=None, timeout=600, returncode=0):
    """Run `python ARGUMENTS` in isolation and return all that it printed. Skips where no namespace can be made."""
    if _prefix() is None:
        pytest.skip("no network namespace can be made here")
    with tempfile.TemporaryFile("w+") as file:  # a pipe would stay open for as long as any process of Ray's lives
        done = _run(arguments, env, cwd=cwd, timeout=timeout, stdout=file, stderr=subprocess.STDOUT)
        file.seek(0)
        output = file.read()
    assert done.returncode == returncode, output[-20_000:]
    return output


def run_pytest(node, *options, **settings):
    """Run a file or a node of tests in isolation. Name such a file so that pytest doesn't collect it by itself."""
    return run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", node, *options, cwd=ROOT, **settings)


if __name__ == "__main__":
    sys.exit(_run(sys.argv[1:]).returncode if _prefix() else "no network namespace can be made here")
