"""Structured outputs: constraints become grammars, and grammars become token masks."""
