"""Observations nest in dicts and tuples, as their spaces do."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from replaystore.store.spaces import unflatten


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_tree(function, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_tree(function, branch) for branch in tree)
    return function(tree)


def leaf_spaces(space: Space) -> list[Any]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        branches = space.values() if isinstance(space, spaces.Dict) else space
        return [leaf for branch in branches for leaf in leaf_spaces(branch)]
    return [space]


def blank_rows(space: Space, count: int) -> Any:
    """A batch of zeros, or of the first category where a space has categories."""
    parts = (np.full((count, *leaf.shape), getattr(leaf, "start", 0), leaf.dtype) for leaf in leaf_spaces(space))
    return unflatten(space, parts)
