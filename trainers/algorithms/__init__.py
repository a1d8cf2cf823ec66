"""One file for each algorithm: its policy, and its update from top to bottom."""
