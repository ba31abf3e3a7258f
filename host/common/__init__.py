"""Small utilities that any layer may import."""
