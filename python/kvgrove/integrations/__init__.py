"""Connects the engine to other libraries. `import kvgrove` loads none of them."""
