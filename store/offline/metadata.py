"""What lies around the steps: file names, JSON files, and the notes that our own exports carry."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from replaystore.store.offline import space_json
from replaystore.store.offline.limits import check_value_size
from replaystore.store.offline.protocol import Facts

OURS = "replaystore"
"""The name under which an export keeps what its format has no place for."""

_FACT_TYPES: dict[str, Any] = {"tags": dict, "seed": int, "group": str | int, "has_final_observation": bool}


def read_json(path: Path) -> Any:
    check_value_size(path.stat().st_size, path.name)
    return json.loads(path.read_text(encoding="utf-8-sig"))


def natural(text: object) -> list[str | int]:
    """A sort key that puts episode_2 before episode_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,40})", str(text)))]


def write_spaces(observation: Space, action: Space, extras: Mapping[str, Space], names: Mapping[str, str]) -> str:
    return json.dumps(
        {
            "observation_space": space_json.to_json(observation),
            "action_space": space_json.to_json(action),
            "extra_spaces": {name: space_json.to_json(space) for name, space in extras.items()},
            "extra_names": names,
        }
    )


def read_spaces(text: str | bytes | None) -> dict[str, Any]:
    """Arguments for a Stream."""
    if not text:
        return {}
    value = json.loads(text)
    return {
        "observation_space": space_json.from_json(value["observation_space"]),
        "action_space": space_json.from_json(value["action_space"]),
        "extra_spaces": {name: space_json.from_json(space) for name, space in value["extra_spaces"].items()},
        "extra_names": dict(value["extra_names"]),
    }


def read_facts(text: str | bytes) -> Facts:
    value = json.loads(text)
    facts: Any = {name: value[name] for name, kind in _FACT_TYPES.items() if isinstance(value.get(name), kind)}
    if value.get("ending") == "interrupted":  # the format made us flag it as truncated
        facts["ending"] = "interrupted"
    return facts


def episodes_of_rows(ends: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, dict[str, Facts]]:
    """For rows of episodes laid back to back with these exclusive ends: episode numbers, step indexes and lengths."""
    rows = np.arange(start, stop)
    numbers = np.searchsorted(ends, rows, side="right")
    starts = np.where(numbers > 0, ends[numbers - 1], 0)
    lengths = ends[numbers] - starts
    _, first = np.unique(numbers, return_index=True)
    return numbers, rows - starts, {str(numbers[row]): Facts(length=int(lengths[row])) for row in first}
