"""Holds the model and its caches, and computes the steps that the engine plans."""
