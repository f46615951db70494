"""Send versions of live weights to another job, through storage or directly."""
