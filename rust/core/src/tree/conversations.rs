//! What a scheduler needs to know of conversations, all of which the stamps record.
//!
//! A prompt continues a conversation if it extends the prompt that last used its deepest known
//! block. A block is a conversation's own while no other request has used it. So nothing is kept
//! for a conversation but its cached blocks and their ghosts.

use std::collections::HashSet;

use super::{NodeId, PrefixMatch, Tree};
use crate::eviction::{ConversationId, PromptEnd};
use crate::tier::Memory::{Device, Host};
use crate::tier::Space;
use crate::{DEFAULT_PRIORITY, Token, fingerprint};

/// What the cache has known of a prompt.
pub(crate) struct Precedent {
    /// The leading tokens that are cached or were evicted.
    pub known_tokens: usize,
    /// Whether the prompt extends an earlier one.
    pub is_continuation: bool,
}

impl Tree {
    /// Follows a prompt past its match, through the ghosts. `found` is `None` if its scope has no
    /// root, and `before` is the fingerprint of the match.
    pub fn precedent(
        &self,
        found: Option<PrefixMatch>,
        before: fingerprint::Fingerprint,
        tokens: &[Token],
    ) -> Precedent {
        let tokens_per_block = self.tokens_per_block;
        let matched = found.map_or(0, |found| found.end);
        let mut end = matched - matched % tokens_per_block;
        let mut path = found.iter().flat_map(|found| self.path(found.node)).map(|id| &self[id]);
        let mut stamp = path.find(|node| node.start < end).and_then(|node| node.stamp);
        let blocks = fingerprint::of_blocks(before, &tokens[end..], tokens_per_block);
        for (blocks, ghost) in self.ghosts.walk(blocks) {
            (end, stamp) = (end + blocks * tokens_per_block, Some(ghost));
        }
        let is_extended =
            |earlier: PromptEnd| earlier.is_extended_by(tokens, end, tokens_per_block);
        Precedent {
            known_tokens: end.clamp(matched, tokens.len()),
            is_continuation: stamp.is_some_and(|stamp| is_extended(stamp.prompt)),
        }
    }

    /// The number of the last release.
    pub fn releases(&self) -> u64 {
        self.policy.releases()
    }

    /// Whether the device and the host together have `count` blocks or slots that are free, below
    /// the default priority, or unused since before the release `since`.
    pub fn has_unused(&self, space: Space, count: usize, since: u64) -> bool {
        let mut total = 0;
        let mut is_enough = |blocks| {
            total += blocks;
            total >= count
        };
        let mut counted = HashSet::new();
        for memory in [Device, Host] {
            if is_enough(self.pool.free(space, memory))
                || self.aux_blocks.unused(space, memory, since).any(&mut is_enough)
            {
                return true;
            }
            let leaves = self.idle.leaves(memory).unused(since).filter(|_| space == Space::Blocks);
            for id in leaves.flat_map(|leaf| self.unused_ancestors(leaf, since, &mut counted)) {
                if is_enough(self[id].blocks.len()) {
                    return true;
                }
            }
        }
        false
    }

    /// A leaf and its ancestors, up to the first that is in use or has been `counted`.
    fn unused_ancestors(
        &self,
        leaf: NodeId,
        since: u64,
        counted: &mut HashSet<NodeId>,
    ) -> Vec<NodeId> {
        let is_unused = |&id: &NodeId| {
            let node = &self[id];
            let is_old = node.stamp.is_some_and(|stamp| stamp.release < since);
            node.is_idle() && (is_old || node.claims.priority() < DEFAULT_PRIORITY)
        };
        self.path(leaf).take_while(|id| is_unused(id) && counted.insert(*id)).collect()
    }

    /// Makes the unlocked blocks that only this conversation has used the first to be evicted.
    pub fn end_conversation(&mut self, conversation: ConversationId) {
        let mut seen = HashSet::new();
        for leaf in self.idle.leaves_of(conversation).collect::<Vec<_>>() {
            let is_own = |&id: &NodeId| {
                !self[id].is_locked() && self[id].conversation() == Some(conversation)
            };
            let own = self.path(leaf).take_while(|id| is_own(id) && seen.insert(*id));
            for id in own.collect::<Vec<_>>() {
                self.edit_claims(id, |claims| claims.is_ended = true);
            }
        }
    }
}
