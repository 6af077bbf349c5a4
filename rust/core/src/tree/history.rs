//! The tree's input to the eviction policy: the history of each prompt that opens, and each
//! release.

use super::{NodeId, PrefixMatch, Tree, key};
use crate::Token;
use crate::eviction::{AccessFeatures, PromptEnd, PromptHistory, Span};
use crate::fingerprint::{self, Fingerprint};
use crate::tier::Memory::{Device, Host};
use crate::tier::Space::Blocks;

impl Tree {
    /// Reports a prompt and its match to the policy.
    pub fn record_access(&mut self, found: PrefixMatch, tokens: &[Token]) -> AccessFeatures {
        let known = self.policy.learns().then(|| self.prompt_history(found, tokens));
        let mut access = self.policy.record_access(tokens.len(), &known.unwrap_or_default());
        access.prompt = PromptEnd::of(tokens, self.tokens_per_block);
        access
    }

    /// Stamps every node on the locked path to `id` with a new release.
    pub fn stamp_path(&mut self, id: NodeId, access: &AccessFeatures) {
        if !self[id].public {
            return;
        }
        let tokens_per_block = self.tokens_per_block;
        let release = self.policy.release(access, self[id].end().div_ceil(tokens_per_block));
        let mut next = id;
        while let node = &mut self.nodes[next]
            && let Some(parent) = node.parent
        {
            self.idle.remove(next, node);
            let span = node.span(tokens_per_block);
            node.stamp = Some(if access.is_prefetch {
                self.policy.refresh(release, span)
            } else {
                self.policy.restamp(access, release, span)
            });
            self.idle.insert(next, node);
            if node.claims.is_ended {
                self.edit_claims(next, |claims| claims.is_ended = false);
            }
            next = parent;
        }
    }

    /// The number of the last release.
    pub fn releases(&self) -> u64 {
        self.policy.releases()
    }

    /// Whether the block in which a match ends, or the start of that block, has been evicted.
    pub fn was_evicted(&self, before: Fingerprint, tokens: &[Token], matched: usize) -> bool {
        let start = matched - matched % self.tokens_per_block;
        let block = key(&tokens[start..], self.tokens_per_block);
        let mut longer = fingerprint::of_prefixes(before, block).skip(matched - start);
        longer.any(|block| self.ghosts.starts_with(block))
    }

    /// The fingerprint of the last whole block of a match, or else that of its scope.
    pub fn fingerprint_at(&self, found: PrefixMatch) -> Fingerprint {
        let node = &self[found.node];
        let whole = &node.fingerprints[..(found.end - node.start) / self.tokens_per_block];
        let last = whole.last().or_else(|| self[node.parent?].fingerprints.last());
        last.copied().unwrap_or_else(|| fingerprint::of_scope(&node.scope))
    }

    /// The prompt's blocks that are cached, and after them those that are ghosts.
    fn prompt_history(&self, found: PrefixMatch, tokens: &[Token]) -> PromptHistory {
        let tokens_per_block = self.tokens_per_block;
        let boundary = found.end - found.end % tokens_per_block;
        let rest = &tokens[boundary..];
        let ghosts = self.ghosts.walk(fingerprint::of_blocks(
            self.fingerprint_at(found),
            rest,
            tokens_per_block,
        ));
        let mut left = rest.len();
        let ghosts: Vec<_> = (ghosts.map(|(blocks, stamp)| {
            let is_partial = left < tokens_per_block;
            left = left.saturating_sub(blocks * tokens_per_block);
            Span { blocks, is_partial, stamp: Some(stamp) }
        }))
        .collect();

        // A partial block counts if all of it matches.
        let end = if ghosts.is_empty() && found.end == self[found.node].end() {
            found.end
        } else {
            boundary
        };
        let nodes = self.path(found.node).map(|id| &self[id]).filter(|node| node.start < end);
        let mut spans: Vec<_> = (nodes.filter(|node| node.parent.is_some()))
            .map(|node| Span {
                blocks: (node.end().min(end) - node.start).div_ceil(tokens_per_block),
                ..node.span(tokens_per_block)
            })
            .collect();
        spans.reverse();
        spans.extend(ghosts);
        let room = self.available(Blocks, Device) + self.available(Blocks, Host);
        let room_blocks = room / self.layout.groups;
        PromptHistory { spans, cached_blocks: end.div_ceil(tokens_per_block), room_blocks }
    }
}
