"""What the engine asks of a model, and unmodified transformers models that provide it."""
