"""Finds plugins, calls their hooks, and names them in errors."""
