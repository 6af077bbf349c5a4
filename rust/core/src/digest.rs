//! The names of blocks outside the process: chained BLAKE3 digests.
//!
//! A scope's digest covers the cache's identity, the adapter and the salt, each delimited. A block's
//! is the hash of its tokens, as little-endian 32-bit integers, keyed by the digest before it.

use crate::{Scope, Token};

/// Names a block together with all that its K and V depend on.
pub type Digest = [u8; 32];

/// What the first block of a scope is chained to.
pub(crate) fn of_scope(identity: &[u8], scope: &Scope) -> Digest {
    let mut hasher = blake3::Hasher::new_derive_key("kvgrove scope 1");
    for part in [Some(identity), scope.adapter.as_deref(), scope.salt.as_deref()] {
        let length = part.map_or(u64::MAX, |bytes| bytes.len() as u64);
        hasher.update(&length.to_le_bytes()).update(part.unwrap_or_default());
    }
    hasher.finalize().into()
}

/// The digest of each block of `tokens`, which follow the block or the scope that has `before`.
pub(crate) fn of_blocks(
    mut before: Digest,
    tokens: &[Token],
    tokens_per_block: usize,
) -> Vec<Digest> {
    let mut bytes = Vec::new();
    let digest = |block: &[Token]| {
        bytes.clear();
        bytes.extend(block.iter().flat_map(|token| token.to_le_bytes()));
        before = blake3::keyed_hash(&before, &bytes).into();
        before
    };
    tokens.chunks(tokens_per_block).map(digest).collect()
}
