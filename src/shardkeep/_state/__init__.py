"""User objects to leaves, and back."""
