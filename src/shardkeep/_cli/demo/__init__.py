"""`shardkeep demo`: train on 2 ranks, resume on 3, and check that nothing changed."""
