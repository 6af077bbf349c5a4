"""The capacity planner: recorded requests, replayed through a cache that keeps only books."""
