"""The cache that a serving loop drives: its manager, sequences and steps."""
