"""Tokenization, chat and generation, shared by the HTTP routes and `LLM`. It knows no HTTP."""
