"""Random histories of a store and its samplers, against the plain model."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from replaystore.sampler import Prioritized, Sampler, Sequences, Transitions
from tests.sampler.model import Pair, action, observation, places, reward

STREAMS = st.integers(0, 2)
ENDINGS = st.sampled_from(["terminated", "truncated"])
ALPHA, BETA, EPS = 0.5, 0.7, 0.01
WINDOWS = [
    Transitions(gamma=0.5),
    Transitions(3, 0.5, 3),
    Sequences(3, 2, 2, gamma=0.5),
    Sequences(3, gamma=0.5, full_only=True),
]


def accepts(episode):
    return episode.tags["kind"] != 1


class Machine(RuleBasedStateMachine):
    both = None

    @initialize(
        capacity=st.sampled_from([1, 2, 5, 12, 40, None]),
        window=st.sampled_from(WINDOWS),
        where=st.sampled_from([None, accepts]),
    )
    def create(self, capacity, window, where):
        self.folder = Path(tempfile.mkdtemp())
        self.both, self.window, self.where = Pair(self.folder / "store", capacity, streams=3), window, where
        self.priorities, self.largest, self.batches = {}, 1.0, []
        self.open_sampler()

    def open_sampler(self):
        selection = Prioritized("p", ALPHA, BETA, EPS, normalize="store")
        self.sampler = Sampler(self.both.store, selection, self.window, where=self.where, seed=0)

    def teardown(self):
        if self.both is not None:
            self.sampler.close()
            self.both.store.close()
            shutil.rmtree(self.folder)

    @rule(streams=st.lists(STREAMS, min_size=1, max_size=8))
    def step(self, streams):
        for stream in streams:
            self.both.step(stream)

    @rule(stream=STREAMS, ending=ENDINGS)
    def last_step(self, stream, ending):
        self.both.step(stream, ending)

    @rule(stream=STREAMS, ending=st.sampled_from(["terminated", "truncated", "interrupted"]))
    def end_by_hand(self, stream, ending):
        self.both.end(stream, ending)

    @rule(length=st.integers(1, 15), ending=ENDINGS, has_final_observation=st.booleans())
    def append(self, length, ending, has_final_observation):
        self.both.append(length, ending, has_final_observation)

    @precondition(lambda self: self.both.model.held)
    @rule(data=st.data(), kind=st.integers(0, 2))
    def tag(self, data, kind):
        episode = data.draw(st.sampled_from(self.both.model.listed()))
        self.both.store.tag(episode.id, {"kind": kind})
        episode.tags["kind"] = kind

    @precondition(lambda self: any(episode.ending != "open" for episode in self.both.model.listed()))
    @rule(data=st.data())
    def delete(self, data):
        episode = data.draw(st.sampled_from([e for e in self.both.model.listed() if e.ending != "open"]))
        self.both.store.delete(episode.id)
        self.both.model.delete(episode)

    @rule(closed=st.booleans())
    def reopen(self, closed):
        if closed:
            self.sampler.close()
        self.sampler = None
        self.both.reopen()
        self.open_sampler()

    @rule()
    def compact(self):
        self.both.store.compact()

    @rule()
    def sync(self):
        self.both.store.sync()

    def take_in(self):
        self.priorities = {place: self.priorities.get(place, self.largest) for place in self.both.model.held}

    @precondition(lambda self: self.both.model.anchors(self.window, self.where))
    @rule()
    def sample(self):
        self.take_in()
        batch = self.sampler.sample(6)
        found = self.both.model.check(batch, self.window)
        masses = {place: self.priorities[place] ** ALPHA for place in self.both.model.anchors(self.window, self.where)}
        weights = [(masses[place] / min(masses.values())) ** -BETA for place in found]
        np.testing.assert_allclose(batch["weight"], weights, rtol=1e-5)
        self.batches.append(batch)

    @precondition(lambda self: self.batches)
    @rule(data=st.data(), errors=st.lists(st.floats(-50, 50), min_size=6, max_size=6))
    def update(self, data, errors):
        self.take_in()
        batch = data.draw(st.sampled_from(self.batches))
        self.sampler.update_priorities(batch, errors)
        for place, error in zip(places(batch, self.window), errors, strict=True):
            if place in self.priorities:
                self.priorities[place] = abs(error) + EPS
                self.largest = max(self.largest, abs(error) + EPS)

    @rule()
    def read_everything(self):
        self.take_in()
        expected = self.both.model.anchors(self.window, self.where)
        assert self.both.model.check(self.sampler.all(), self.window) == expected
        stored = self.both.store.priorities("p")
        assert list(zip(stored["episode_id"].tolist(), stored["t"].tolist(), strict=True)) == expected
        np.testing.assert_allclose(stored["priority"], [self.priorities[place] for place in expected])

    @invariant()
    def episodes_agree(self):
        store, model = self.both.store, self.both.model
        assert (len(store), store.num_added) == (len(model.held), len(model.added))
        firsts = {id: min(t for other, t in model.held if other == id) for id, _ in model.held}
        assert [(e.id, e.length, e.total_reward, e.ending, e.tags, e.first_step) for e in store.episodes()] == [
            (e.id, e.length, e.total_reward, e.ending, e.tags, firsts[e.id]) for e in model.listed()
        ]
        for expected in model.listed()[:1]:
            id, episode, steps = expected.id, store.episode(expected.id), range(firsts[expected.id], expected.length)
            assert episode.observations[:-1].tolist() == [observation(id, t).tolist() for t in steps]
            assert episode.actions.tolist() == [action(id, t) for t in steps]
            assert episode.rewards.tolist() == [reward(id, t) for t in steps]


TestMachine = pytest.mark.slow(Machine.TestCase)
TestMachine.settings = settings(max_examples=60, stateful_step_count=40)
