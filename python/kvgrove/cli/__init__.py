"""The `kvgrove` command."""
