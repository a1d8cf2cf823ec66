"""A run's options: what they are, and how a file and its overrides become them."""
