//! The cache: sequences and steps over one tree and one pool.
//!
//! Every call checks all that it is given before it changes anything.

mod check;
mod commit;
mod control;
mod gather;
mod prepare;
mod sequences;

use slotmap::SlotMap;

use crate::error::require;
use crate::sequence::State;
use crate::tree::Tree;
use crate::{
    BlockId, Config, DecoderState, Error, MAX_TOKEN, Plan, Result, Sequence, SequenceId, Token,
};
pub use commit::Next;
pub use control::{Match, Reason};
pub(crate) use prepare::Entry;
pub use prepare::Prepared;
pub use sequences::Prompt;

slotmap::new_key_type! {
    /// Names a step of one cache, from `prepare` until `commit` or `abort`.
    pub struct StepId;
}

/// The state of the pool, and counters since the cache was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Free, cached and live blocks together.
    pub total_blocks: usize,
    /// Blocks that hold nothing.
    pub free_blocks: usize,
    /// Blocks that can be reused or evicted, and that no sequence holds.
    pub cached_blocks: usize,
    /// Blocks that a sequence or a step holds.
    pub live_blocks: usize,
    /// The most that were ever live.
    pub peak_live_blocks: usize,
    /// Tokens that matched when their sequence was opened.
    pub hit_tokens: u64,
    /// Tokens that sequences were opened with.
    pub query_tokens: u64,
}

/// The books of one KV pool. See the [crate's documentation](crate) for an example.
#[derive(Debug)]
pub struct Cache {
    config: Config,
    tree: Tree,
    sequences: SlotMap<SequenceId, Sequence>,
    steps: SlotMap<StepId, Vec<Entry>>,
    gathers: Vec<gather::Gather>,
    decoder: DecoderState,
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
            gathers: Vec::new(),
            decoder: DecoderState::default(),
            counters: Stats::default(),
        })
    }

    /// What it was made from.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The owner of the beams' cache indirection.
    pub fn decoder_state(&self) -> &DecoderState {
        &self.decoder
    }

    /// Counts blocks and hits.
    pub fn stats(&self) -> Stats {
        Stats {
            total_blocks: self.config.blocks,
            free_blocks: self.tree.pool.allocator.free(),
            cached_blocks: self.tree.cached_blocks(),
            live_blocks: self.live_blocks(),
            ..self.counters
        }
    }

    /// Forgets everything. Open sequences go on, but what they compute is never reused.
    ///
    /// `identity` replaces the old one, for when the weights have changed.
    pub fn reset(&mut self, identity: Vec<u8>) {
        self.tree.clear();
        self.tree.identity = identity;
    }

    /// Looks at an open sequence.
    pub fn sequence(&self, id: SequenceId) -> Result<&Sequence> {
        let sequence = self.sequences.get(id);
        (sequence.filter(|sequence| sequence.state != State::Closing)).ok_or(Error::Closed)
    }

    /// The blocks that hold a sequence's tokens in one group: those that its beams share, and then
    /// the beams' own, in no promised order.
    pub fn block_ids(&self, id: SequenceId, group: usize) -> Result<Vec<BlockId>> {
        let sequence = self.sequence(id)?;
        let groups = self.config.groups.len();
        require!(group < groups, "there is no layer group {group}");
        let mut blocks = sequence.tables[group].clone();
        if let Some(beams) = &sequence.beams {
            blocks.extend(beams.blocks().skip(group).step_by(groups));
        } else if blocks.len() == sequence.shared_blocks {
            let borrowed = sequence.hold.borrowed;
            blocks.extend(borrowed.map(|node| self.tree[node].groups[group].blocks[0]));
        }
        Ok(blocks)
    }

    /// Describes a step to the model and the kernels.
    pub fn plan(&self, step: StepId) -> Result<Plan<'_>> {
        let entries = self.steps.get(step).ok_or(Error::StaleStep)?;
        let tokens_per_block = self.config.tokens_per_block;
        Ok(Plan::new(entries, &self.sequences, &self.decoder, tokens_per_block))
    }

    fn live_blocks(&self) -> usize {
        self.config.blocks - self.tree.available_blocks()
    }

    fn note_peak(&mut self) {
        self.counters.peak_live_blocks = self.counters.peak_live_blocks.max(self.live_blocks());
    }
}

fn require_tokens(tokens: &[Token]) -> Result<()> {
    let bits = tokens.iter().fold(0, |bits, token| bits | token);
    require!(bits <= MAX_TOKEN, "token ids run from 0 to {MAX_TOKEN}");
    Ok(())
}
