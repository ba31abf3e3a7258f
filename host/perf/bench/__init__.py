"""A load generator for any OpenAI-compatible server, and its reports."""
