"""The Rust core and the CPU kernels. Private: use the classes that `kvgrove` exports."""

__version__: str

# The books

# The CPU kernels
