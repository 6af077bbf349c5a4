//! Inspecting, retaining and evicting cached prefixes without opening a sequence.

use std::ops::Range;

use super::{Cache, Prompt};
use crate::error::require;
use crate::events::NumberedEvent;
use crate::fingerprint::{self, Fingerprint};
use crate::tier::Memory::{Device, Host};
use crate::tier::Space::{Blocks, States};
use crate::tree::{KnownPrefix, NodeId, PrefixMatch};
use crate::{BlockId, ConversationId, Error, Priority, Result, SubscriberId, Token, Unused};

/// Why a prefix match ends where it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Only the prompt's last token is left, and that never matches.
    EndOfPrompt,
    /// More is cached than the prompt's `max_reuse` allows.
    MaxReuse,
    /// The next tokens were cached, and have been evicted.
    Evicted,
    /// The cached prefix continues with a different token at this position.
    Differs(usize),
    /// The next tokens were never cached, or were evicted too long ago to be remembered.
    NeverSeen,
    /// The cache reuses only whole blocks, and none is left before the prompt's last token.
    BlockBorder,
    /// More tokens match, but their window blocks or their recurrent state are not cached.
    NotResumable,
    /// Prefix caching is turned off.
    ReuseOff,
}

/// The prefix hit that opening a prompt would get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Match {
    /// The number of tokens that need no compute.
    pub tokens: usize,
    /// How many of those tokens, counted from the end, are on the host.
    pub host_tokens: usize,
    /// The matched whole blocks of full-attention groups that are in use already, and so take no
    /// further room.
    pub live_blocks: usize,
    /// Why the match is not longer.
    pub reason: Reason,
    /// The tokens after the hit that the cache has had, and has evicted.
    pub evicted_tokens: usize,
    /// Whether the prompt extends an earlier one, as the next turn of a conversation does.
    pub is_continuation: bool,
}

impl Cache {
    /// Looks a prompt up without locking the matched blocks or counting a use of them.
    pub fn peek(&mut self, prompt: &Prompt) -> Result<Match> {
        let (tree_tokens, tree) = (self.tree_tokens(prompt)?, &self.tree);
        let found = tree.find_root(&prompt.scope).map(|root| tree.lookup(root, &tree_tokens));
        let tokens = found.map_or(0, |found| {
            self.reusable(&tree_tokens, prompt.max_reuse, prompt.partial_reuse, found)
        });
        let before = match found {
            Some(found) => tree.fingerprint_at(found),
            None => fingerprint::of_scope(&prompt.scope),
        };
        let reason = self.reason(prompt, &tree_tokens, found, before, tokens);
        let KnownPrefix { known_tokens, is_continuation } =
            tree.known_prefix(found, before, &tree_tokens);
        // Where a prompt branches off, there may never have been a state or a window to resume from.
        let was_resumable = is_continuation || known_tokens > found.map_or(0, |found| found.end);
        let limit = known_tokens.min(prompt.max_reuse).min(prompt.tokens.len() - 1);
        let limit = limit - limit % self.granularity(prompt.partial_reuse);
        let evicted_tokens = if was_resumable { limit.saturating_sub(tokens) } else { 0 };
        let mut path = found.iter().flat_map(|found| tree.path(found.node)).map(|id| &tree[id]);
        let live = path.find(|node| node.pins > 0 && node.memory == Device);
        let live_tokens = live.map_or(0, |node| node.end().min(tokens));
        let live_blocks = live_tokens / self.config.tokens_per_block * tree.layout.full;
        let host_tokens = tokens - found.map_or(0, |found| tree.device_tokens(found.node, tokens));
        Ok(Match { tokens, host_tokens, live_blocks, reason, evicted_tokens, is_continuation })
    }

    /// Explains why only `reusable` tokens of a prompt hit.
    fn reason(
        &self,
        prompt: &Prompt,
        tree_tokens: &[Token],
        found: Option<PrefixMatch>,
        before: Fingerprint,
        reusable: usize,
    ) -> Reason {
        let (tree, last) = (&self.tree, prompt.tokens.len() - 1);
        let end = found.map_or(0, |found| found.end);
        let at_boundary = !(self.config.partial_reuse && prompt.partial_reuse)
            && (1..self.config.tokens_per_block).contains(&(last - reusable));
        let goes_on = found.is_some_and(|found| {
            end < tree[found.node].end() || (end > 0 && !tree[found.node].children.is_empty())
        });
        match end {
            _ if !self.config.reuse => Reason::ReuseOff,
            _ if reusable + self.granularity(prompt.partial_reuse)
                <= end.min(last).min(prompt.max_reuse) =>
            {
                Reason::NotResumable
            }
            _ if end > prompt.max_reuse && prompt.max_reuse < last => Reason::MaxReuse,
            _ if end >= last && !at_boundary => Reason::EndOfPrompt,
            _ if !at_boundary && tree.was_evicted(before, tree_tokens, end) => Reason::Evicted,
            _ if end < last && goes_on => Reason::Differs(end),
            _ if at_boundary => Reason::BlockBorder,
            _ => Reason::NeverSeen,
        }
    }

    /// Replaces all claims on the cached blocks of a prefix that begin at or after `start` by the
    /// prefix's own retention, whose durations start now. Returns the number of the prefix's tokens
    /// in those blocks.
    pub fn retain(&mut self, prefix: &Prompt, start: usize) -> Result<usize> {
        let Some((node, positions)) = self.cached_part(prefix, start)? else { return Ok(0) };
        let retention_map = self.tree.retention_map(&prefix.retention, prefix.tokens.len());
        self.tree.replace_claims(node, positions.start, &retention_map);
        Ok(positions.len())
    }

    /// Evicts the unlocked blocks of a prefix that begin at or after `start`, with all their
    /// descendants. Returns the number of blocks freed on the device and the host.
    pub fn evict(&mut self, prefix: &Prompt, start: usize) -> Result<usize> {
        let free = |cache: &Self| {
            cache.tree.pool.free(Blocks, Device) + cache.tree.pool.free(Blocks, Host)
        };
        let before = free(self);
        if let Some((node, positions)) = self.cached_part(prefix, start)? {
            self.tree.prune(node, positions.start);
        }
        Ok(free(self) - before)
    }

    /// Returns the node that ends with a prefix's last cached block, and the matched positions in
    /// the blocks from `start` on, if there are any. A block that differs from the prefix belongs
    /// to another prompt, and is left out.
    fn cached_part(
        &mut self,
        prefix: &Prompt,
        start: usize,
    ) -> Result<Option<(NodeId, Range<usize>)>> {
        let tokens = self.tree_tokens(prefix)?;
        let Some(root) = self.tree.find_root(&prefix.scope) else { return Ok(None) };
        let found = self.tree.lookup(root, &tokens);
        let differs = found.end < prefix.tokens.len() && found.end < self.tree[found.node].end();
        let end = found.end - if differs { found.end % self.config.tokens_per_block } else { 0 };
        let start = start.min(end).next_multiple_of(self.config.tokens_per_block);
        Ok((start < end).then(|| (self.tree.split_at_token(found.node, end).last(), start..end)))
    }

    /// The number of sequences that have been released so far, which numbers the last release.
    pub fn releases(&self) -> u64 {
        self.tree.releases()
    }

    /// Whether the device and the host have so many blocks and state slots that are free or unused.
    pub fn has_unused(&self, blocks: usize, slots: usize, unused: Unused) -> bool {
        self.tree.has_unused(States, slots, unused) && self.tree.has_unused(Blocks, blocks, unused)
    }

    /// Gives the lowest priority to the unlocked blocks that only this conversation has used, until
    /// they are used again. Claims on them still count.
    pub fn end_conversation(&mut self, conversation: ConversationId) {
        self.tree.end_conversation(conversation);
    }

    /// A block's priority. It is the default for a block that is free, or that does not exist.
    pub fn priority(&self, block: BlockId) -> Priority {
        self.tree.pool.priority(block)
    }

    /// Sets the time that retention durations are measured on, in seconds from any origin.
    pub fn set_time(&mut self, now_s: f64) -> Result<()> {
        require!(now_s.is_finite(), "the time must be finite, not {now_s}");
        self.tree.set_time(now_s);
        Ok(())
    }

    /// Starts a queue of up to `max_events` events, which is also bounded in bytes. Its first
    /// events describe what is cached now, and count against neither bound.
    pub fn subscribe(&mut self, max_events: usize) -> Result<SubscriberId> {
        require!(max_events > 0, "max_events must be at least 1");
        Ok(self.tree.subscribe(max_events))
    }

    /// Ends a queue. Doing so twice is harmless.
    pub fn unsubscribe(&mut self, id: SubscriberId) {
        self.tree.unsubscribe(id);
    }

    /// Takes the oldest event out of a queue.
    pub fn next_event(&mut self, id: SubscriberId) -> Option<NumberedEvent> {
        self.tree.subscribers.next(id)
    }

    /// Empties a queue, and returns a `Cleared` event followed by events for all that is cached
    /// now.
    pub fn snapshot(&mut self, id: SubscriberId) -> Result<Vec<NumberedEvent>> {
        self.tree
            .snapshot(id)
            .ok_or_else(|| Error::Invalid("the subscription is closed".to_owned()))
    }

    /// The number of events sent so far. The caller wakes the subscribers when it has grown.
    pub fn events_sent(&self) -> u64 {
        self.tree.subscribers.sent
    }
}
