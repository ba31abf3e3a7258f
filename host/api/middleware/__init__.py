"""ASGI middleware, which applies to plugins' routes too."""
