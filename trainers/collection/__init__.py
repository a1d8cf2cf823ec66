"""Stepping environments: to fill a store, or to evaluate a policy."""
