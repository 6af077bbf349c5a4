//! Retention priorities: the claims that a sequence makes, and the claims that a node has.
//!
//! A *claim* asks for a priority. It is in force while its sequence locks the block, and then for
//! its duration. A block's priority is its highest claim in force, even if that is below the
//! default, which applies to a block without claims.
//!
//! A node only counts the holders of its claims. A sequence whose claim has been replaced must not
//! release another sequence's claim. So replacements are numbered, and a sequence does not touch
//! the nodes whose claims were replaced after it opened.

use std::ops::Range;

use crate::Result;
use crate::error::require;

/// From 0 to 100. Lower is evicted first.
pub type Priority = u8;

/// The priority of a block that has no claim.
pub const DEFAULT_PRIORITY: Priority = 35;

const MAX_PRIORITY: Priority = 100;

/// A request to keep a block at some priority.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim {
    /// From 0 to 100.
    pub priority: Priority,
    /// How long the claim stays in force after its sequence unlocks the block. It may be infinite.
    pub duration_s: f64,
}

/// A claim on the blocks whose first token lies in `start..end` of a prompt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenRange {
    /// The first position.
    pub start: usize,
    /// The position after the last. It may lie past the prompt.
    pub end: usize,
    /// The claim on those blocks.
    pub claim: Claim,
}

/// The claims of one sequence. The default makes none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Retention {
    /// The claims on the prompt, in ascending order.
    ranges: Vec<TokenRange>,
    decode: Option<Claim>,
}

impl Retention {
    /// Claims ranges of the prompt, given in any order, and the blocks that begin after it.
    pub fn new(mut ranges: Vec<TokenRange>, decode: Option<Claim>) -> Result<Self> {
        ranges.sort_by_key(|range| range.start);
        let mut boundary = 0;
        for &TokenRange { start, end, .. } in &ranges {
            require!(start < end, "the range from {start} to {end} is empty or reversed");
            require!(
                start >= boundary,
                "the range from {start} overlaps one that ends at {boundary}"
            );
            boundary = end;
        }
        for Claim { priority, duration_s } in ranges.iter().map(|range| range.claim).chain(decode) {
            require!(priority <= MAX_PRIORITY, "priority must be 0 to 100, not {priority}");
            let is_duration = duration_s >= 0.0;
            require!(is_duration, "duration_s must be at least 0, not {duration_s}");
        }
        Ok(Self { ranges, decode })
    }

    /// The end of the highest-priority range that ends inside the prompt, or 0.
    pub(crate) fn checkpoint(&self, prompt_tokens: usize) -> usize {
        let inside = self.ranges.iter().filter(|range| range.end < prompt_tokens);
        inside.max_by_key(|range| range.claim.priority).map_or(0, |range| range.end)
    }

    /// Lays the claims out over the blocks of a sequence whose prompt has `prompt_tokens`.
    pub(crate) fn retention_map(
        &self,
        prompt_tokens: usize,
        tokens_per_block: usize,
        epoch: Epoch,
    ) -> RetentionMap {
        let boundary =
            |position: usize| position.min(prompt_tokens).next_multiple_of(tokens_per_block);
        let prompt = self
            .ranges
            .iter()
            .map(|range| (boundary(range.start), boundary(range.end), range.claim));
        let decode = self.decode.map(|claim| (boundary(prompt_tokens), usize::MAX, claim));
        let spans = prompt.chain(decode).filter(|(start, end, _)| start < end);
        let ranges = spans.map(|(start, end, claim)| TokenRange { start, end, claim }).collect();
        RetentionMap { ranges, epoch }
    }
}

/// The number of times that claims have been replaced in a cache.
pub(crate) type Epoch = u64;

/// A sequence's claims, as ascending ranges that start and end on block boundaries.
#[derive(Clone, Debug, Default)]
pub(crate) struct RetentionMap {
    ranges: Vec<TokenRange>,
    /// The epoch in which the sequence opened. A fork has its parent's.
    epoch: Epoch,
}

impl RetentionMap {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The claimed ranges from `start` on, each with its priority.
    pub fn priorities(&self, start: usize) -> impl Iterator<Item = (Priority, Range<usize>)> {
        let ranges = self.ranges.iter().filter(move |range| range.end > start);
        ranges.map(move |range| (range.claim.priority, range.start.max(start)..range.end))
    }

    /// The claim on `position`, and the range of positions around it that have the same claim.
    pub fn span(&self, position: usize) -> (Option<Claim>, Range<usize>) {
        let next = self.ranges.partition_point(|range| range.end <= position);
        match self.ranges.get(next) {
            Some(range) if range.start <= position => (Some(range.claim), range.start..range.end),
            after => {
                let start = self.ranges[..next].last().map_or(0, |range| range.end);
                (None, start..after.map_or(usize::MAX, |range| range.start))
            }
        }
    }
}

/// All the claims on a node that have one priority.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Level {
    priority: Priority,
    holders: u32,
    /// When the last of the released claims expires.
    until_s: f64,
    /// Whether one of the claims never expires.
    is_endless: bool,
}

/// The claims on a node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Claims {
    /// The claims, by ascending priority.
    levels: Vec<Level>,
    /// The epoch in which the claims were last replaced.
    epoch: Epoch,
    /// Whether the node's conversation has ended. Without a claim it then has the lowest priority,
    /// until its next release.
    pub is_ended: bool,
}

impl Claims {
    /// The claims of a node that one sequence has just made.
    pub fn held(claim: Option<Claim>) -> Self {
        let mut claims = Self::default();
        claim.into_iter().for_each(|claim| claims.acquire(claim));
        claims
    }

    /// The claims that replace all others on a node: at most one, whose duration starts now.
    pub fn replacement(claim: Option<Claim>, now_s: f64, epoch: Epoch) -> Self {
        let mut claims = Self { epoch, ..Self::held(claim) };
        claim.into_iter().for_each(|claim| claims.release(claim, now_s));
        claims
    }

    pub fn is_empty(&self) -> bool {
        self.levels.is_empty()
    }

    /// Whether a sequence may change these claims. It may unless they were replaced after it
    /// opened.
    pub fn can_be_changed_by(&self, retention_map: &RetentionMap) -> bool {
        self.epoch <= retention_map.epoch
    }

    pub fn priority(&self) -> Priority {
        let unclaimed = if self.is_ended { 0 } else { DEFAULT_PRIORITY };
        self.levels.last().map_or(unclaimed, |level| level.priority)
    }

    /// The highest priority that a store may use. A store has no clock, so only endless claims
    /// raise it.
    pub fn store_limit(&self) -> Priority {
        let endless = self.levels.iter().filter(|level| level.is_endless);
        endless.map(|level| level.priority).fold(DEFAULT_PRIORITY, Priority::max)
    }

    /// When the priority will change unless something else happens first.
    pub fn deadline_s(&self) -> Option<f64> {
        let top =
            self.levels.last().filter(|level| level.holders == 0 && level.until_s.is_finite());
        top.map(|level| level.until_s)
    }

    pub fn acquire(&mut self, claim: Claim) {
        let level = self.level(claim.priority);
        level.holders += 1;
        level.is_endless |= claim.duration_s.is_infinite();
    }

    /// Releases a held claim, which starts its duration.
    pub fn release(&mut self, claim: Claim, now_s: f64) {
        let level = self.level(claim.priority);
        level.holders = level.holders.checked_sub(1).expect("the claim is held");
        level.until_s = level.until_s.max(now_s + claim.duration_s);
    }

    /// Adds the claims of a node that nobody holds.
    pub fn inherit(&mut self, other: &Self) {
        for &Level { priority, until_s, is_endless, .. } in &other.levels {
            let level = self.level(priority);
            level.until_s = level.until_s.max(until_s);
            level.is_endless |= is_endless;
        }
    }

    pub fn expire(&mut self, now_s: f64) {
        self.levels.retain(|level| level.holders > 0 || level.until_s > now_s);
    }

    fn level(&mut self, priority: Priority) -> &mut Level {
        let index = self.levels.partition_point(|level| level.priority < priority);
        if self.levels.get(index).is_none_or(|level| level.priority != priority) {
            self.levels.insert(
                index,
                Level { priority, holders: 0, until_s: f64::MIN, is_endless: false },
            );
        }
        &mut self.levels[index]
    }
}
