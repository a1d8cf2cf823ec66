"""Stores behind other libraries' trainers. Import the module of your library: sb3, rllib, torchrl or pettingzoo."""

__all__ = ["pettingzoo", "rllib", "sb3", "torchrl"]
