"""What a learner's errors mean for priorities."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaystore.sampler.batch import as_numpy, find
from replaystore.sampler.marking import first_not_finite
from replaystore.sampler.windows import Shape
from replaystore.store.errors import InvalidError

MAXIMUM_SHARE = 0.9  # R2D2's eta


def ids_and_errors(batch: Any, errors: Any, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """One id and one finite error for each window, in new arrays; or a refusal."""
    is_batch = isinstance(batch, (dict, Mapping))
    try:
        ids, errors = as_numpy(find(batch, "id") if is_batch else batch), as_numpy(errors).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"errors must be an array of numbers: {error}") from None
    if ids.ndim != 1 or (ids.dtype.kind not in "iu" and ids.size):
        raise InvalidError("update_priorities takes a batch that has its 'id', or those ids as they came")
    if errors.ndim == 2 and len(errors) == len(ids) and errors.shape[1]:
        if shape.has_time:
            errors = _of_sequences(errors, find(batch, "mask") if is_batch else None, shape)
        elif errors.shape[1] == 1:
            errors = errors[:, 0]
    if errors.shape != ids.shape:
        raise InvalidError(f"errors must have one entry for each of the {len(ids)} windows, not shape {errors.shape}")
    if (place := first_not_finite(errors := np.ascontiguousarray(errors))) >= 0:
        raise InvalidError(f"errors[{place}] is {errors[place]}, so no priority was changed; check the loss")
    return ids.astype(np.int64), errors


def _of_sequences(errors: np.ndarray, mask: Any, shape: Shape) -> np.ndarray:
    """Mix the maximum and the mean over the steps that are learned from: neither burn-in nor padding."""
    if errors.shape[1] == 1:
        return errors[:, 0]
    if mask is None:
        raise InvalidError("errors for each step need the batch's 'mask'; pass the batch rather than its ids")
    mask = as_numpy(mask).astype(bool)[:, shape.burn_in :]
    if errors.shape[1] not in (mask.shape[1], mask.shape[1] + shape.burn_in):
        raise InvalidError(
            f"errors must have one entry for each sequence, or for each of its {mask.shape[1]} steps, with or "
            f"without the burn-in, not shape {errors.shape}"
        )
    sizes = np.where(mask, np.abs(errors[:, -mask.shape[1] :]), 0)
    return MAXIMUM_SHARE * sizes.max(axis=1) + (1 - MAXIMUM_SHARE) * sizes.sum(axis=1) / mask.sum(axis=1)
