"""Write a checkpoint of any readable format in another, a few megabytes at a time."""
