"""Disaggregated prefill: one engine writes its blocks straight into the pool of another."""
