"""The archives of `torch.save`, which DCP's and Megatron's files contain too."""
