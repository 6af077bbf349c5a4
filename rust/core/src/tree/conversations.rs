//! What a scheduler needs to know of conversations, all of which the stamps record.
//!
//! A prompt continues a conversation if it extends the prompt that last used its deepest known
//! block. A block is a conversation's own while no other request has used it. So nothing is kept
//! for a conversation but its cached blocks and their ghosts.

use std::collections::HashSet;

use super::{NodeId, PrefixMatch, Tree};
use crate::eviction::{ConversationId, PromptEnd};
use crate::{Token, fingerprint};

/// What the cache has known of a prompt.
pub(crate) struct KnownPrefix {
    /// The leading tokens that are cached or were evicted.
    pub known_tokens: usize,
    /// Whether the prompt extends an earlier one.
    pub is_continuation: bool,
}

impl Tree {
    /// Follows a prompt past its match, through the ghosts. `found` is `None` if its scope has no
    /// root, and `before` is the fingerprint of the match.
    pub fn known_prefix(
        &self,
        found: Option<PrefixMatch>,
        before: fingerprint::Fingerprint,
        tokens: &[Token],
    ) -> KnownPrefix {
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
        KnownPrefix {
            known_tokens: end.clamp(matched, tokens.len()),
            is_continuation: stamp.is_some_and(|stamp| is_extended(stamp.prompt)),
        }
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
