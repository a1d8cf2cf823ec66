"""Starting a run from another run's weights."""

import logging
from pathlib import Path
from typing import Any

from replaystore.store.errors import InvalidError, NotFoundError
from replaystore.trainers.algorithms.learner import Learner
from replaystore.trainers.config.options import Config
from replaystore.trainers.run.checkpoints import Checkpoints, load_tensors
from replaystore.trainers.run.folder import POLICY, Record

log = logging.getLogger(__name__)

_DECIDING = ("trunk.", "head.", "filter.")


def policy_weights(folder: Path) -> dict[str, Any]:
    try:
        return load_tensors(folder / POLICY)
    except FileNotFoundError:
        raise NotFoundError(f"{folder} has no {POLICY} yet. It is written with the run's first checkpoint.") from None


def warm_start(learner: Learner, config: Config) -> None:
    """All that decides the best action must fit. The rest, such as the spread of actions, is taken if it does."""
    path = Path(str(config.initial_policy))
    folder = path.parent if path.name == POLICY else path
    theirs, weights, ours = Record.load(folder).config, policy_weights(folder), learner.policy.state_dict()

    misfits = [name for name in {**ours, **weights} if name.startswith(_DECIDING) and not name.endswith("_sigma")]
    misfits = [name for name in misfits if not _fits(name, ours, weights)]
    if misfits or theirs.model.fcnet_activation != config.model.fcnet_activation:
        pairs = ((name, value, getattr(config.model, name)) for name, value in theirs.model)
        changes = [f"model.{name} is {then} there and {now} here" for name, then, now in pairs if then != now]
        cause = "; ".join(changes) or f"{misfits[0]} differs, so check env, frame_stack and observation_filter"
        raise InvalidError(f"initial_policy: the policy in {folder} has another shape than this run's: {cause}.")
    learner.policy.load_state_dict({name: weights[name] for name in ours if _fits(name, ours, weights)}, strict=False)

    took_critics = hasattr(learner, "critics") and _take_critics(learner, folder)
    learner.update_targets(1.0)
    log.info(f"Starting from the policy{' and critics' if took_critics else ''} of {folder}.")


def _fits(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return name in ours and name in theirs and ours[name].shape == theirs[name].shape


def _take_critics(learner: Learner, folder: Path) -> bool:
    """IQL's critics regress onto its value network, so it takes both or neither."""
    parts = ("critics.", "value.") if hasattr(learner, "value") else ("critics.",)
    checkpoint = Checkpoints(folder).newest()
    ours, theirs = (
        {name: value for name, value in networks.items() if name.startswith(parts)}
        for networks in (learner.state_dict(), checkpoint["learner"]["networks"] if checkpoint else {})
    )
    if not all(_fits(name, ours, theirs) for name in {**ours, **theirs}):
        return False
    learner.load_state_dict(theirs, strict=False)
    return True
