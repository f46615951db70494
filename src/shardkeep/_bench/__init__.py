"""A storage benchmark: the checkpoints of a large model, written and read by the real engine."""
