"""Checkpoint formats: what the bytes in a directory mean."""
