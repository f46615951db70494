"""Work on a checkpoint from one process: inspect, verify, diff, copy, gc and convert."""
