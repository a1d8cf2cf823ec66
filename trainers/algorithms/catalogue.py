"""The algorithms, by the names that a configuration gives them."""

from replaystore.trainers.algorithms.bc import BC
from replaystore.trainers.algorithms.dqn import DQN
from replaystore.trainers.algorithms.iql import IQL
from replaystore.trainers.algorithms.learner import Learner
from replaystore.trainers.algorithms.ppo import PPO
from replaystore.trainers.algorithms.sac import SAC

LEARNERS: dict[str, type[Learner]] = {"dqn": DQN, "sac": SAC, "ppo": PPO, "iql": IQL, "bc": BC}
