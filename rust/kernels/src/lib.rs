//! Paged attention and KV copies for the CPU.
