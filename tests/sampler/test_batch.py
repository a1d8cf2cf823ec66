import numpy as np
import pytest
import torch

from replaystore.sampler import Episodes, Sampler, Sequences
from replaystore.store import InvalidError


def test_tensors_have_the_arrays_values_and_types(pair):
    both = pair()
    both.append(5)
    batch = Sampler(both.store, window=Sequences(2)).all()
    tensors = batch.to_torch("cpu")
    assert all(isinstance(tensor, torch.Tensor) for tensor in tensors.values())
    for key, array in batch.items():
        np.testing.assert_array_equal(tensors[key].numpy(), array, strict=True)


def test_a_fragment_splits_into_chunks_that_start_from_stored_state(pair):
    both = pair()
    both.append(400)
    chunks = Sampler(both.store, window=Sequences(160, stride=160)).all().split(10)
    assert chunks["t"].tolist() == np.arange(400).reshape(40, 10).tolist()
    assert chunks["memory"][:, 0, 0].tolist() == list(range(0, 400, 10))
    assert np.unique(chunks["id"], return_counts=True)[1].tolist() == [16, 16, 8]


def test_chunks_keep_burn_in_and_pad_their_tail(counting):
    store = counting([1, 2, 3, 4, 5])
    chunks = Sampler(store, window=Sequences(5, stride=5, burn_in=1)).all().split(2)
    assert chunks["reward"].tolist() == [[0, 1, 2], [2, 3, 4], [4, 5, 0]]
    assert Sampler(store, window=Episodes()).all().split(8)["reward"].tolist() == [[1, 2, 3, 4, 5, 0, 0, 0]]
    with pytest.raises(InvalidError, match="Sequences or Episodes"):
        Sampler(store).all().split(2)


def test_minibatches_of_64000_chunks_from_320000(counting):
    store = counting()
    for first in range(0, 3_200_000, 320_000):
        store.append_episode(first + np.arange(320_001), np.zeros(320_000, int), np.zeros(320_000))
    chunks = Sampler(store, window=Sequences(160, stride=160), keys=["obs"]).all().split(10)
    minibatches = [minibatch["obs"] for minibatch in chunks.minibatches(64_000, seed=0)]
    assert [obs.shape for obs in minibatches] == [(64_000, 10)] * 5
    assert (np.diff(minibatches[0]) == 1).all()
    assert (np.diff(minibatches[0][:, 0]) < 0).any()
    assert (np.sort(np.concatenate(minibatches).ravel()) == np.arange(3_200_000)).all()
