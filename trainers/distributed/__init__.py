"""Beyond one machine, on Ray: stores served by actors, and shards that sample as one. Needs the `ray` extra."""

from replaystore.trainers.distributed.served_store import ServedStore
from replaystore.trainers.distributed.sharded_sampler import ShardedSampler

__all__ = ["ServedStore", "ShardedSampler"]
