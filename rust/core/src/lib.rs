//! The books of a paged, prefix-reusing KV cache.
