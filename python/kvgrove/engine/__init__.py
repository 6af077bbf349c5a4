"""The asyncio layer: an engine that turns requests into steps."""
