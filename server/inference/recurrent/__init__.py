"""Sampling from hybrid models, whose recurrent layers have a state instead of keys and values."""
