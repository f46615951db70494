"""What a training loop needs around saves and loads."""
