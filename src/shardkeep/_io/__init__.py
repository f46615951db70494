"""Reads and writes of blocks, and copies between tensors and the buffer pool."""
