"""The memory of an LLM server, as a library."""
