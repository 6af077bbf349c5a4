//! The eviction policy, which chooses the next idle leaf to evict.
//!
//! Priority comes first: the policy chooses only among the leaves of the lowest priority. All that
//! it knows of a node is the [`Stamp`] that the node's last release left on it.

mod adaptive;
mod ghosts;
mod guard;
mod leaves;

use std::num::NonZeroU64;

use crate::checkpoint::HEADER_TOKENS;
use crate::fingerprint::{self, Fingerprint};
use crate::tree::NodeId;
use crate::{DEFAULT_PRIORITY, Priority, Token};
pub(crate) use adaptive::AccessFeatures;
use adaptive::Adaptive;
pub(crate) use ghosts::Ghosts;
pub(crate) use leaves::Leaves;

/// The eviction order among blocks of equal priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Eviction {
    /// The blocks with the fewest expected hits for their room go first. The policy learns the
    /// expected hits as it runs.
    #[default]
    Adaptive,
    /// The least recently released go first.
    Lru,
}

/// A digest of the name that a caller has given to a conversation.
pub type ConversationId = NonZeroU64;

/// The end of a released prompt, by which to recognise the next turn of its conversation.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct PromptEnd {
    tokens: u32,
    /// The fingerprint of the tokens from the last block boundary up to the answer's header.
    fingerprint: Fingerprint,
}

impl PromptEnd {
    pub fn of(prompt: &[Token], tokens_per_block: usize) -> Self {
        let kept = prompt.len().saturating_sub(HEADER_TOKENS);
        let rest = &prompt[kept - kept % tokens_per_block..kept];
        let fingerprint = fingerprint::of_blocks(0, rest, tokens_per_block).next().unwrap_or(0);
        Self { tokens: prompt.len() as u32, fingerprint }
    }

    /// Whether a longer prompt begins with this one, given that its `agreed` first tokens do.
    pub fn is_extended_by(self, prompt: &[Token], agreed: usize, tokens_per_block: usize) -> bool {
        let tokens = self.tokens as usize;
        (1..prompt.len()).contains(&tokens)
            && tokens < agreed + tokens_per_block + HEADER_TOKENS
            && Self::of(&prompt[..tokens], tokens_per_block) == self
    }
}

/// Says which idle blocks a request may take without evicting any that is still wanted.
#[derive(Clone, Copy, Debug)]
pub struct Unused {
    /// The first release that counts as recent.
    pub since: u64,
    /// The request's own priority. Recent blocks would be evicted before any of a higher one.
    pub priority: Priority,
}

impl Unused {
    pub(crate) fn includes(self, priority: Priority, release: u64) -> bool {
        priority < DEFAULT_PRIORITY || (priority <= self.priority && release < self.since)
    }
}

/// The record that a release leaves on each node of its path.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Stamp {
    /// The release's number.
    pub release: u64,
    /// The blocks that had been allocated by then.
    clock: u64,
    pub prompt: PromptEnd,
    /// The conversation that has made all of the node's releases, if one has.
    pub conversation: Option<ConversationId>,
    /// The usual gap between the conversation's turns, in allocated blocks over the pool's size.
    turn_gap: Option<f32>,
    /// One over the blocks on its path, so that each request counts the same.
    weight: f32,
    /// The releases that the node has had.
    uses: u32,
    class: u8,
}

/// Consecutive blocks of a path that have the same stamp.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub blocks: usize,
    pub is_partial: bool,
    /// `None` while the sequence that computed them has not been released.
    pub stamp: Option<Stamp>,
}

/// The cached and the evicted blocks of a prompt that is being opened, counted in one layer group.
#[derive(Debug, Default)]
pub(crate) struct PromptHistory {
    /// The prompt's cached blocks, followed by its evicted ones.
    pub spans: Vec<Span>,
    pub cached_blocks: usize,
    /// The blocks of the pool that nobody holds.
    pub room_blocks: usize,
}

#[derive(Debug)]
pub(crate) struct Policy {
    /// `None` for LRU, which is the same policy with nothing learnt and a single class.
    adaptive: Option<Box<Adaptive>>,
    /// The blocks that have been allocated. Ages are measured on it.
    clock: u64,
    releases: u64,
}

impl Policy {
    pub fn new(eviction: Eviction, pool_blocks: usize, tokens_per_block: usize) -> Self {
        let adaptive = || Box::new(Adaptive::new(pool_blocks, tokens_per_block));
        Self { adaptive: (eviction == Eviction::Adaptive).then(adaptive), clock: 0, releases: 0 }
    }

    pub fn count_allocation(&mut self, blocks: usize) {
        self.clock += blocks as u64;
    }

    /// The number of the last release.
    pub fn releases(&self) -> u64 {
        self.releases
    }

    /// Whether the policy uses a prompt's history, which otherwise need not be collected.
    pub fn learns(&self) -> bool {
        self.adaptive.is_some()
    }

    /// Learns from a prompt that is being opened.
    pub fn record_access(&mut self, prompt_tokens: usize, known: &PromptHistory) -> AccessFeatures {
        match &mut self.adaptive {
            Some(adaptive) => adaptive.record_access(prompt_tokens, known, self.clock),
            None => AccessFeatures::default(),
        }
    }

    /// Begins the release of a path of `blocks` blocks. Returns the part that its nodes' stamps
    /// share.
    pub fn release(&mut self, access: &AccessFeatures, blocks: usize) -> Stamp {
        self.releases += 1;
        let AccessFeatures { prompt, conversation, .. } = *access;
        let (release, clock) = (self.releases, self.clock);
        let stamp = Stamp { release, clock, prompt, conversation, ..Stamp::default() };
        match &mut self.adaptive {
            Some(adaptive) => adaptive.release(access, blocks, stamp),
            None => stamp,
        }
    }

    /// The new stamp of one node of that path.
    pub fn restamp(&mut self, access: &AccessFeatures, release: Stamp, node: Span) -> Stamp {
        let is_shared = node.stamp.is_some_and(|last| last.conversation != release.conversation);
        let release = if is_shared { Stamp { conversation: None, ..release } } else { release };
        match &mut self.adaptive {
            Some(adaptive) => adaptive.restamp(access, release, node),
            None => release,
        }
    }

    /// The new stamp of a node that has only been loaded. It is recent, and otherwise as it was.
    pub fn refresh(&mut self, release: Stamp, node: Span) -> Stamp {
        if let Some(adaptive) = &mut self.adaptive {
            adaptive.guard.restamp(release.release, node);
        }
        Stamp { release: release.release, clock: release.clock, ..node.stamp.unwrap_or(release) }
    }

    /// The leaf to evict from. Rank may rise or fall with age, so both ends of each class compete.
    pub fn victim(&self, leaves: &Leaves) -> Option<NodeId> {
        let rank = |class, clock| {
            self.adaptive.as_ref().map_or(0.0, |policy| policy.rank(class, self.clock - clock))
        };
        let ranked = leaves.lowest_ends().map(|(class, leaf)| (rank(class, leaf.clock), leaf));
        let lowest =
            ranked.min_by(|left, right| left.0.total_cmp(&right.0).then(left.1.cmp(right.1)));
        lowest.map(|(_, leaf)| leaf.id)
    }
}
