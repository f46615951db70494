"""Megatron Core's checkpoint API, on shardkeep's engine."""
