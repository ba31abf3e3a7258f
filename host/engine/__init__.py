"""Decides what runs in each step. It handles block numbers and token ids, never tensors."""
