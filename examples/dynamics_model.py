"""Fit a forward model on the whole buffer, between the agent's updates.

    python examples/dynamics_model.py [KEY=VALUE ...]

The agent learns from batches of 32. The model's sampler is its own, and `sweep` and `all` give whatever the store holds
at the call, so they grow with it.
"""

import logging
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from replaystore.sampler import Sampler
from replaystore.trainers import Result, Run, train

CONFIG = {
    "algorithm": "sac",
    "env": "Pendulum-v1",
    "run_dir": "runs/dynamics_model",
    "steps": 5000,
    "train_batch_size": 32,
    "num_steps_sampled_before_learning_starts": 100,
    "model": {"fcnet_hiddens": [64, 64]},
}
STEPS_BETWEEN_FITS = 500
EPOCHS = 20


class ForwardModel:
    """A callback that learns how Pendulum's observation changes under an action."""

    run: Run | None = None

    def begin(self, run: Run) -> None:
        """What is kept goes into every checkpoint, and comes back after a resume."""
        self.run = run
        with torch.random.fork_rng():  # the agent's random numbers stay as they were
            self.network = run.keep("network", nn.Sequential(nn.Linear(3 + 1, 64), nn.SiLU(), nn.Linear(64, 3)))
        self.optimizer = run.keep("optimizer", torch.optim.Adam(self.network.parameters(), lr=3e-3))
        self.sampler = run.keep("sampler", Sampler(run.store, keys=["obs", "action", "next_obs"], seed=0))

    def error(self, batch: Mapping[str, Any]) -> Tensor:
        change = self.network(torch.cat([batch["obs"], batch["action"]], 1))
        return (batch["obs"] + change - batch["next_obs"]).square().mean()

    def __call__(self, run: Run) -> None:
        if run is not self.run:
            self.begin(run)
        if run.steps % STEPS_BETWEEN_FITS:
            return

        for _ in range(EPOCHS):
            for batch in self.sampler.sweep(256, shuffle=True):  # every transition once, in bounded memory
                self.optimizer.zero_grad()
                self.error(batch.to_torch("cpu")).backward()
                self.optimizer.step()

        everything = self.sampler.all().to_torch("cpu")  # or all of them as one batch
        with torch.no_grad():
            error = self.error(everything)
        run.log(model_error=error)
        print(f"Fitted on all {len(everything['obs']):,} transitions: mean squared error {error:.5f}")


def main(overrides: list[str]) -> Result:
    return train(CONFIG, overrides, callbacks=ForwardModel())


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main(sys.argv[1:])
