"""Boxes, keys, dtypes, the saved tree and the planner. This package imports no torch."""
