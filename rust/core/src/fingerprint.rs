//! Cheap 32-bit names for blocks, each chained to all that comes before it.
//!
//! They are the same in every run. No hit depends on one, so a collision changes no answer.

use crate::{Scope, Token};

pub(crate) type Fingerprint = u32;

/// The number of tokens that one multiplication hashes.
const STRIDE: usize = 4;

/// The fingerprint of a scope, which a prompt's first block is chained to.
pub(crate) fn of_scope(scope: &Scope) -> Fingerprint {
    let part = |state, part: &Option<Vec<u8>>| {
        let length = part.as_ref().map_or(u64::MAX, |bytes| bytes.len() as u64);
        part.iter().flatten().fold(fold(state, length), |state, &byte| fold(state, byte.into()))
    };
    [&scope.adapter, &scope.salt].into_iter().fold(0, part) as Fingerprint
}

/// The fingerprint of each block of `tokens`, which follow the block that has `before`.
pub(crate) fn of_blocks(
    mut before: Fingerprint,
    tokens: &[Token],
    tokens_per_block: usize,
) -> impl Iterator<Item = Fingerprint> {
    tokens.chunks(tokens_per_block).map(move |block| {
        before = seal(absorb(0, block), block.len(), before);
        before
    })
}

/// Like [`of_blocks`], all at once. Blocks of the default size get a loop that is unrolled for it.
pub(crate) fn of_all_blocks(
    mut before: Fingerprint,
    mut tokens: &[Token],
    tokens_per_block: usize,
) -> Vec<Fingerprint> {
    const DEFAULT_TOKENS: usize = 16;
    let mut fingerprints = Vec::with_capacity(tokens.len().div_ceil(tokens_per_block));
    if tokens_per_block == DEFAULT_TOKENS {
        let blocks;
        (blocks, tokens) = tokens.as_chunks::<DEFAULT_TOKENS>();
        fingerprints.extend(blocks.iter().map(move |block| {
            before = seal(absorb(0, block), DEFAULT_TOKENS, before);
            before
        }));
    }
    let before = fingerprints.last().copied().unwrap_or(before);
    fingerprints.extend(of_blocks(before, tokens, tokens_per_block));
    fingerprints
}

/// The fingerprint that a block would have if it ended after each of its tokens, in one pass.
pub(crate) fn of_prefixes(
    before: Fingerprint,
    block: &[Token],
) -> impl Iterator<Item = Fingerprint> {
    (1..=block.len()).scan(0, move |strides, len| {
        let state = absorb(*strides, &block[(len - 1) / STRIDE * STRIDE..len]);
        if len.is_multiple_of(STRIDE) {
            *strides = state;
        }
        Some(seal(state, len, before))
    })
}

fn absorb(mut state: u64, tokens: &[Token]) -> u64 {
    let (strides, rest) = tokens.as_chunks::<STRIDE>();
    for &[first, second, third, fourth] in strides {
        state = fold(state ^ pair(first, second), pair(third, fourth));
    }
    rest.iter().fold(state, |state, &token| fold(state, token.into()))
}

/// Only this last step of a block's hash depends on the previous block.
fn seal(state: u64, len: usize, before: Fingerprint) -> Fingerprint {
    fold(state, pair(before, len as u32)) as Fingerprint
}

fn fold(left: u64, right: u64) -> u64 {
    const KEYS: [u64; 2] = [0x9E37_79B9_7F4A_7C15, 0xD6E8_FEB8_6659_FD93];
    let product = u128::from(left ^ KEYS[0]) * u128::from(right ^ KEYS[1]);
    product as u64 ^ (product >> 64) as u64
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}
