"""Directories and files: where bytes are kept."""
