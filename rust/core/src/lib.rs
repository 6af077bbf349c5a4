//! The block manager of a paged, prefix-reusing KV cache.
//!
//! A [`Cache`] knows which block holds the K and V of which tokens, and holds none of the bytes.
//! It does no I/O, starts no thread and reads no clock. It answers with plain data: block tables,
//! slots, and lists of copies for its caller to carry out.
//!
//! A sequence has *known* tokens and *computed* tokens, and a step closes some of the gap.
//! Prefill and decode differ only in how wide the gap is.
//!
//! ```
//! use kvgrove_core::{Cache, Config, Next, Prompt};
//!
//! let mut cache = Cache::new(Config::new(64, 4))?;
//!
//! let first = cache.open(Prompt::new(vec![1, 2, 3, 4, 5, 6]))?;
//! let step = cache.prepare(&[first], None)?.step;
//! assert_eq!(cache.metadata(step)?.slots(0), [4, 5, 6, 7, 8, 9]);
//! // The model writes K and V to those slots, attends, and chooses token 7.
//! cache.commit(step, Next::Tokens(&[7]))?;
//! cache.close(first);
//!
//! // Five tokens match: one whole block, which is shared, and the start of one to copy.
//! let second = cache.open(Prompt::new(vec![1, 2, 3, 4, 5, 9]))?;
//! assert_eq!(cache.sequence(second)?.cached_tokens(), 5);
//! let prepared = cache.prepare(&[second], None)?;
//! assert_eq!(prepared.copies, [[2, 3]]);
//! assert_eq!(cache.metadata(prepared.step)?.inputs().tokens, [9]);
//! # Ok::<(), kvgrove_core::Error>(())
//! ```

#![forbid(unsafe_code)]

mod allocator;
mod aux_blocks;
mod beams;
mod cache;
mod cascade;
mod checkpoint;
mod config;
mod decoder_state;
mod digest;
mod draft;
mod error;
mod events;
mod eviction;
mod fingerprint;
mod layers;
mod media;
mod metadata;
mod ngrams;
mod pool;
mod retention;
mod scope;
pub mod search;
mod sequence;
mod tier;
mod transfer;
mod tree;

pub use allocator::{Allocator, BlockId, MAX_BLOCKS, RESERVED_BLOCK};
pub use beams::MAX_WIDTH;
pub use cache::{
    Cache, GroupStats, HostStats, Match, Next, Outcome, PrefixId, Prepared, Prompt, Reason,
    SlotStats, Stats, StepId, StepPart, StoreLookup, Supplied,
};
pub use config::Config;
pub use decoder_state::DecoderState;
pub use digest::Digest;
pub use draft::{Draft, MAX_DRAFT_TOKENS};
pub use error::{Error, Result};
pub use events::{Event, NumberedEvent, SubscriberId};
pub use eviction::{ConversationId, Eviction, Unused};
pub use layers::{LayerKind, Window};
pub use media::Media;
pub use metadata::{AttentionMetadata, Indirection, Inputs, Matrix, Trees};
pub use ngrams::NGrams;
pub use retention::{Claim, DEFAULT_PRIORITY, Priority, Retention, TokenRange};
pub use scope::Scope;
pub use sequence::{Sequence, SequenceId};
pub use tier::Tier;
pub use transfer::{Transfer, TransferNumber};
pub use tree::Chain;

/// A token id.
pub type Token = u32;

/// The largest token id. Every id fits the 32-bit signed integers that tensors use.
pub const MAX_TOKEN: Token = i32::MAX as Token;

/// The place of one token in the pool: `block id * tokens per block + offset in the block`.
pub type Slot = u64;
