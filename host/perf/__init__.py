"""Measures performance: `host bench` on real servers, and `host simulate` without a model."""
