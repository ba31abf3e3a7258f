"""Runs transformers' own code for an attention-only architecture that has no family here.

Its matmuls and attention go through `ops`. Importing this package takes seconds.
"""

from host.models.fallback.config import fallback_config

__all__ = ["fallback_config"]
