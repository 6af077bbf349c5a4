"""Attention and copies over paged K and V: one interface, a CPU and a CUDA back end."""
