"""The save pipeline."""
