"""Check that checkpoints work on a storage and a cluster."""
