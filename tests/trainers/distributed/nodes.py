"""A Ray cluster of two nodes on loopback, for whatever runs under `tests.isolation`."""

import contextlib
import os

import ray
from ray.cluster_utils import Cluster

from tests.isolation import start_ray


class TwoNodes:
    """This process is on the head. The other node has the resource "far", and two GPUs that exist only for Ray."""

    def __init__(self):
        os.environ["RAY_prestart_worker_first_driver"] = "0"  # noqa: SIM112
        # A head that `Cluster` started would try to tell Ray's makers that usage statistics are off.
        start_ray(num_cpus=1, num_gpus=1, resources={"near": 1})
        self._cluster = Cluster(shutdown_at_exit=False)
        self._cluster.head_node = ray._private.worker._global_node
        self.add_far()

    def add_far(self):
        options = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 100 << 20}
        address = self._cluster.gcs_address
        self._far = self._cluster.add_node(gcs_address=address, num_gpus=2, resources={"far": 1}, **options)

    def remove_far(self, graceful=False):
        self._cluster.remove_node(self._far, allow_graceful=graceful)
        self._far = None

    def close(self):
        with contextlib.ExitStack() as stack:
            stack.callback(ray.shutdown)
            if self._far:
                self.remove_far(graceful=True)
