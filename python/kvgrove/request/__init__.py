"""Requests, batches and results, as plain data."""
