"""Tensor parallelism: one scheduler, and ranks that each hold a part of the model and the cache."""
