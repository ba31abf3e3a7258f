"""Replays loads through the real scheduler and a policy, on a virtual clock and with no model."""
