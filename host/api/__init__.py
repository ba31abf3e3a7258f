"""Text and HTTP: everything between a client and the engine."""
