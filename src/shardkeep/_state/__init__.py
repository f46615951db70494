"""Users' objects to boxes and encoded values, and back."""
