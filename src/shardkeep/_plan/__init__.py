"""Geometry and the saved tree, as pure functions and plain records. No I/O and no torch."""
