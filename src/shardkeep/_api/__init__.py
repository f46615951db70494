"""The public functions that save and load, and the checks of their arguments."""
