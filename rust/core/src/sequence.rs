//! A sequence: its tokens, and who owns the blocks that hold them.
//!
//! ```text
//! 0                        shared                  computed              len
//! | whole blocks, in the   | the rest of what has  | known, and waiting  |
//! | tree, under its lock   | been computed         | for a step          |
//! ```
//!
//! Between steps, the middle range is less than a block. That block is either the sequence's own,
//! and the last in its table, or *borrowed*: it is pinned in the tree and is not in the table until
//! the next step copies it.
//!
//! An *ordinary* sequence has a single history. A sequence has *widened* once a commit has given it
//! several beams, and all that follows `shared` is then in `beams`.

use crate::aux_blocks::AuxId;
use crate::beams::Beams;
use crate::checkpoint::Checkpoints;
use crate::error::require;
use crate::eviction::AccessFeatures;
use crate::pool::Duplicate;
use crate::retention::RetentionMap;
use crate::tree::{BlockSource, LockKind, PrefixLock};
use crate::{BlockId, Error, Result, StepId, Token};

slotmap::new_key_type! {
    /// Names an open sequence of one cache. It is never valid again once that is closed.
    pub struct SequenceId;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Idle,
    /// A step or a gather is using its blocks.
    Busy,
    /// The sequence was closed while busy, and is freed when that use ends.
    Closing,
    /// A commit gave the sequence no next token, so it can only be closed.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    /// All computed blocks are on the device, and in the sequence's tables.
    Device,
    /// The path is pinned, but may end on the host. The tables have the reserved block there.
    Loading,
    /// The path has swap locks, and the beams' blocks are on the host.
    Suspended,
}

/// An open step's reservation for a sequence, which a later step needs in order to follow it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reserved {
    pub step: StepId,
    /// The position after the step's last token, not counting its draft.
    pub end: usize,
    /// The sequence's index among the step's last rows, if it reaches its last known token.
    pub last_row: u32,
    /// The slot that gets the sequence's new recurrent state.
    pub state_slot: BlockId,
    /// Whether the step computes a single row without a draft, so that its outcome has one shape.
    pub can_be_followed: bool,
}

/// An open sequence.
#[derive(Debug)]
pub struct Sequence {
    /// The known tokens. In a sequence that has widened, only the tokens from before it did.
    pub(crate) tokens: Vec<Token>,
    pub(crate) computed: usize,
    pub(crate) cached: usize,
    /// The most tokens that it may take from a cache.
    pub(crate) max_reuse: usize,
    /// Whether it may match and publish part of a block, if the cache's config allows that.
    pub(crate) partial_reuse: bool,
    /// The number of leading blocks that the tree owns.
    pub(crate) shared_blocks: usize,
    /// The block table of each group.
    pub(crate) tables: Box<[Vec<BlockId>]>,
    pub(crate) lock: PrefixLock,
    /// The window blocks that it locks on that path.
    pub(crate) aux_blocks: Vec<AuxId>,
    /// The recurrent state of each row after the computed tokens. It is empty if none are computed.
    pub(crate) states: Vec<AuxId>,
    /// The last snapshot that it has kept or resumed from, which stays locked while it runs.
    pub(crate) snapshot: Option<AuxId>,
    pub(crate) checkpoints: Checkpoints,
    /// Its retention claims, which it holds on its locked path.
    pub(crate) retention_map: RetentionMap,
    pub(crate) access: AccessFeatures,
    pub(crate) beams: Option<Box<Beams>>,
    pub(crate) state: State,
    pub(crate) location: Location,
    /// The open steps that hold it, oldest first.
    pub(crate) reserved: [Option<Reserved>; 2],
    /// Blocks that a commit has replaced by the tree's copies, and that a later open step still
    /// reads.
    pub(crate) duplicates: Vec<Duplicate>,
    /// Whether it becomes [`State::Ended`] once no step holds it.
    pub(crate) is_ending: bool,
    /// Whether its K, V or state may be wrong, so that nobody else may reuse what it computes.
    pub(crate) is_tainted: bool,
    /// Whether its hits count in the statistics.
    pub(crate) is_counted: bool,
    /// Whether its scope has an adapter. Caching this spares most steps a look at the tree.
    pub(crate) has_adapter: bool,
}

impl Sequence {
    /// The number of known tokens, in each beam.
    pub fn known_tokens(&self) -> usize {
        self.tokens.len() + self.beams.as_ref().map_or(0, |beams| beams.depth())
    }

    /// The number of leading tokens whose K and V are in the cache.
    pub fn computed_tokens(&self) -> usize {
        self.computed
    }

    /// The number of tokens that needed no compute: at its opening or fork, or supplied since.
    pub fn cached_tokens(&self) -> usize {
        self.cached
    }

    /// The number of beams, which is its number of rows in a step.
    pub fn width(&self) -> usize {
        self.beams.as_ref().map_or(1, |beams| beams.width())
    }

    /// Whether the sequence is swapped out to the host.
    pub fn is_suspended(&self) -> bool {
        self.location == Location::Suspended
    }

    /// Whether its hits count in the statistics.
    pub fn is_counted(&self) -> bool {
        self.is_counted
    }

    pub(crate) fn lock_kind(&self) -> LockKind {
        if self.is_suspended() { LockKind::Swap } else { LockKind::Pin }
    }

    /// The number of blocks, over all groups, that the sequence owns rather than the tree.
    pub(crate) fn own_blocks(&self) -> usize {
        let beams = self.beams.as_ref().map_or(0, |beams| beams.held_blocks());
        beams + (self.tables[0].len() - self.shared_blocks) * self.tables.len()
    }

    /// The newest open step that holds it.
    pub(crate) fn newest_step(&self) -> Option<&Reserved> {
        self.reserved[1].as_ref().or(self.reserved[0].as_ref())
    }

    /// The position at which its next step begins, after any that are open.
    pub(crate) fn next_position(&self) -> usize {
        self.newest_step().map_or(self.computed, |step| step.end)
    }

    /// The most tokens that its next step can compute. If an open step reaches its last known
    /// token, that is the one token which the open step has yet to sample.
    pub(crate) fn next_tokens(&self) -> usize {
        let known = self.known_tokens();
        match self.newest_step() {
            None => known - self.computed,
            Some(step) if step.end < known => known - step.end,
            Some(step) => usize::from(step.can_be_followed && !self.lacks_token()),
        }
    }

    /// Whether its oldest open step computes a token that the previous commit did not supply.
    pub(crate) fn lacks_token(&self) -> bool {
        self.reserved[0].is_some_and(|step| step.end > self.known_tokens())
    }

    /// Whether the sequence is ordinary, and its tables reach the position `end`.
    pub(crate) fn has_room(&self, end: usize, tokens_per_block: usize) -> bool {
        self.beams.is_none() && end <= self.tables[0].len() * tokens_per_block
    }

    /// The column of the beams' grid that the next step writes to.
    pub(crate) fn column(&self, tokens_per_block: usize) -> usize {
        self.computed / tokens_per_block - self.shared_blocks
    }

    /// The aux blocks that it has locked, once for each lock.
    pub(crate) fn locked_aux_blocks(&self) -> impl Iterator<Item = AuxId> {
        self.aux_blocks.iter().chain(&self.states).chain(&self.snapshot).copied()
    }

    /// Returns an error unless the sequence can take part in a step.
    pub(crate) fn require_idle(&self) -> Result<()> {
        match self.state {
            State::Idle => Ok(()),
            State::Busy => Err(Error::Busy),
            State::Closing => Err(Error::Closed),
            State::Ended => Err(Error::Invalid(
                "the last commit gave the sequence no child, so it can only be closed".to_owned(),
            )),
        }
    }

    /// Returns an error unless the sequence is idle or, with `may_follow`, is held only by steps.
    pub(crate) fn require_usable(&self, may_follow: bool) -> Result<()> {
        let follows = may_follow && self.state == State::Busy && self.reserved[0].is_some();
        if follows { Ok(()) } else { self.require_idle() }
    }

    /// Returns an error unless the sequence is idle and has a single history.
    pub(crate) fn require_ordinary(&self, action: &str) -> Result<()> {
        self.require_idle()?;
        require!(
            self.beams.is_none(),
            "cannot {action} a sequence that has widened into beams: call keep_beam first"
        );
        Ok(())
    }

    /// The blocks of its `full` groups up to position `end`, for the tree to take over.
    pub(crate) fn block_source(&mut self, end: usize, full: usize) -> BlockSource<'_> {
        let Self { tokens, tables, retention_map, is_tainted, .. } = self;
        let (tokens, tables) = (&tokens[..end], &mut tables[..full]);
        BlockSource { tokens, tables, retention_map, is_saved: false, is_private: *is_tainted }
    }

    /// Appends `[block * groups + group]` to the tables.
    pub(crate) fn extend_tables(&mut self, blocks: &[BlockId]) {
        let groups = self.tables.len();
        for (group, table) in self.tables.iter_mut().enumerate() {
            table.extend(blocks.iter().skip(group).step_by(groups));
        }
    }

    /// Shortens the tables to `len` blocks, and calls `free` with the dropped blocks from index
    /// `owned` on.
    pub(crate) fn trim(&mut self, len: usize, owned: usize, mut free: impl FnMut(&[BlockId])) {
        for table in &mut self.tables {
            free(table.get(owned.max(len)..).unwrap_or_default());
            table.truncate(len);
        }
    }
}
