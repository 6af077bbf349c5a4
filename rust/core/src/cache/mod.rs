//! The cache: sequences and steps over one tree and one pool.
//!
//! Every call checks all that it is given before it changes anything.

mod capacity;
mod check;
mod checkpoints;
mod commit;
mod control;
mod gather;
mod position;
mod prepare;
mod sequences;
mod speculation;
mod stats;
mod stores;
mod swap;

use slotmap::SlotMap;

use crate::cascade::{self, Reader};
use crate::error::require;
use crate::sequence::{Location, State};
use crate::tree::Tree;
use crate::{
    AttentionMetadata, BlockId, Config, DecoderState, Error, MAX_TOKEN, RESERVED_BLOCK, Result,
    Sequence, SequenceId, Token,
};
pub use commit::{Next, Outcome};
pub use control::{Match, Reason};
pub(crate) use prepare::{Entry, Step};
pub use prepare::{Prepared, StepPart};
pub use sequences::Prompt;
pub use stats::{GroupStats, HostStats, SlotStats, Stats};
pub use stores::{PrefixId, StoreLookup, Supplied};

slotmap::new_key_type! {
    /// Names a step of one cache, from `prepare` until `commit` or `abort`.
    pub struct StepId;
}

/// The block manager of one KV pool. See the [crate's documentation](crate) for an example.
#[derive(Debug)]
pub struct Cache {
    config: Config,
    tree: Tree,
    sequences: SlotMap<SequenceId, Sequence>,
    steps: SlotMap<StepId, Step>,
    /// Steps whose handles were dropped, each with whether its states may have been written. Each
    /// is aborted once no later step follows it.
    abandoned: Vec<(StepId, bool)>,
    gathers: Vec<gather::Gather>,
    decoder: DecoderState,
    is_asleep: bool,
    counters: Stats,
}

impl Cache {
    /// Makes an empty cache.
    pub fn new(config: Config) -> Result<Self> {
        Self::with_identity(config, Vec::new())
    }

    /// Makes an empty cache whose digests are chained to `identity`, which stands for the weights,
    /// the layers' shapes and the dtype.
    pub fn with_identity(config: Config, identity: Vec<u8>) -> Result<Self> {
        config.validate()?;
        Ok(Self {
            tree: Tree::new(&config, identity),
            config,
            sequences: SlotMap::with_key(),
            steps: SlotMap::with_key(),
            abandoned: Vec::new(),
            gathers: Vec::new(),
            decoder: DecoderState::default(),
            is_asleep: false,
            counters: Stats::default(),
        })
    }

    /// The configuration that the cache was made with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The owner of the beams' cache indirection.
    pub fn decoder_state(&self) -> &DecoderState {
        &self.decoder
    }

    /// Forgets all cached prefixes. Open sequences keep running, but their blocks are never reused.
    ///
    /// `identity` replaces the old identity, since the weights may have changed.
    pub fn reset(&mut self, identity: Vec<u8>) {
        self.tree.clear();
        self.tree.identity = identity;
    }

    /// Supplies an identity that was too costly to compute before a subscriber needed digests.
    pub fn set_identity(&mut self, identity: Vec<u8>) -> Result<()> {
        require!(!self.tree.needs_digests(), "blocks already have digests");
        self.tree.identity = identity;
        Ok(())
    }

    /// Returns an open sequence.
    pub fn sequence(&self, id: SequenceId) -> Result<&Sequence> {
        let sequence = self.sequences.get(id);
        (sequence.filter(|sequence| sequence.state != State::Closing)).ok_or(Error::Closed)
    }

    /// The device blocks that hold a sequence's tokens in one group: first the blocks that its
    /// beams share, and then the beams' own, in any order. A block that has left its sliding window
    /// shows as the reserved block.
    pub fn block_ids(&self, id: SequenceId, group: usize) -> Result<Vec<BlockId>> {
        let sequence = self.sequence(id)?;
        let groups = self.config.groups.len();
        require!(group < groups, "there is no layer group {group}");
        let mut blocks = sequence.tables[group].clone();
        if sequence.location != Location::Device {
            blocks.truncate(
                blocks.iter().rposition(|&block| block != RESERVED_BLOCK).map_or(0, |at| at + 1),
            );
        } else if let Some(beams) = &sequence.beams {
            blocks.extend(beams.blocks_of(group));
        } else if blocks.len() == sequence.shared_blocks {
            let borrowed = sequence.lock.borrowed;
            blocks.extend(borrowed.and_then(|node| self.tree.group_blocks(node).nth(group)));
        }
        Ok(blocks)
    }

    /// The order of a step's sequences in which its
    /// [`shared_prefixes`](AttentionMetadata::shared_prefixes) save most reads, as their indices.
    /// `None` if the given order does. Each sequence comes with the tokens that one of its rows
    /// computes, its draft included.
    pub fn cascade_order(&self, parts: &[(SequenceId, usize)]) -> Result<Option<Vec<usize>>> {
        // Groups of full attention come first, and have the longest prefixes to read.
        let reader = |&(id, tokens): &_| {
            Ok(Reader::new(self.sequence(id)?, tokens, 0, self.config.tokens_per_block))
        };
        Ok(cascade::order(&parts.iter().map(reader).collect::<Result<Vec<_>>>()?))
    }

    /// Returns the attention metadata of an open step.
    pub fn metadata(&self, step: StepId) -> Result<AttentionMetadata<'_>> {
        let step = self.steps.get(step).ok_or(Error::StaleStep)?;
        let tokens_per_block = self.config.tokens_per_block;
        Ok(AttentionMetadata::new(
            step,
            &self.sequences,
            &self.decoder,
            &self.tree,
            tokens_per_block,
        ))
    }
}

fn require_tokens(tokens: &[Token]) -> Result<()> {
    let bits = tokens.iter().fold(0, |bits, token| bits | token);
    require!(bits <= MAX_TOKEN, "token ids run from 0 to {MAX_TOKEN}");
    Ok(())
}
