"""The `shardkeep` command."""
