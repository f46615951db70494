"""The load pipeline."""
