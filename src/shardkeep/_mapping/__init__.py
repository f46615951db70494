"""Renames, and the layouts of model families, as views of a `Source`."""
