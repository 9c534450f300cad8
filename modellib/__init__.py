"""What the embedded sampler and the trainer share, so that they compute the same thing."""
