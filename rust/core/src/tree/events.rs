//! Emitting KV events for the tree's changes. Public nodes have digests while there is a subscriber
//! or a store.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::run::Run;
use super::{Chain, NodeId, Tree};
use crate::events::NumberedEvent;
use crate::{Digest, Event, Media, Priority, Scope, SubscriberId, Tier, Token, digest};

/// A store's index, the number of resets so far, and a block's digest.
type StoredBlock = (usize, u64, Digest);

/// The priority that was last emitted for each block in a store.
///
/// Most stores do not report what they evict, so the older of two generations is dropped whenever
/// the newer one is full.
#[derive(Debug, Default)]
pub(super) struct EmittedPriorities {
    newer: BTreeMap<StoredBlock, Priority>,
    older: BTreeMap<StoredBlock, Priority>,
}

impl EmittedPriorities {
    const GENERATION_BLOCKS: usize = 1 << 18;

    /// Records a block's priority, and returns the previous one.
    fn insert(&mut self, block: StoredBlock, priority: Priority) -> Option<Priority> {
        let previous = self.newer.insert(block, priority).or_else(|| self.older.remove(&block));
        if self.newer.len() >= Self::GENERATION_BLOCKS {
            self.older = std::mem::take(&mut self.newer);
        }
        previous
    }

    fn remove(&mut self, block: &StoredBlock) {
        self.newer.remove(block);
        self.older.remove(block);
    }
}

impl Tree {
    /// Adds a subscriber. Its first events describe what is cached already.
    pub fn subscribe(&mut self, capacity: usize) -> SubscriberId {
        if !self.needs_digests() {
            self.public_nodes().into_iter().for_each(|id| self.compute_digests(id, 0));
        }
        let backlog = self.contents().collect();
        self.subscribers.add(capacity, backlog)
    }

    pub fn unsubscribe(&mut self, id: SubscriberId) {
        let had_any = !self.subscribers.is_empty();
        self.subscribers.remove(id);
        if self.subscribers.is_empty() {
            self.saving.emitted = EmittedPriorities::default();
        }
        if had_any && !self.needs_digests() {
            self.nodes.values_mut().for_each(|node| node.digests = Run::default());
        }
    }

    /// The events that bring a mirror from any state to the present one.
    pub fn snapshot(&mut self, id: SubscriberId) -> Option<Vec<NumberedEvent>> {
        if self.subscribers.is_empty() {
            return None;
        }
        let events = [Event::Cleared].into_iter().chain(self.contents()).collect();
        self.subscribers.skip_to(id, events)
    }

    /// Emits a `Stored` event for a node's blocks from `first` on, which are new.
    pub(super) fn emit_stored(&mut self, id: NodeId, first: usize) {
        if self.needs_digests() && self[id].public {
            self.compute_digests(id, first);
        }
        if self.is_watched(id) {
            self.subscribers.send(self.stored(id, first));
        }
    }

    /// Emits a `Removed` event for a node's blocks from `first` on, which are about to be freed.
    pub(super) fn emit_removed(&mut self, id: NodeId, first: usize) {
        if self.is_watched(id) {
            let (digests, tier) = (self[id].digests[first..].to_vec(), self[id].memory.into());
            self.subscribers.send(Event::Removed { digests, tier });
        }
        self.nodes[id].digests.truncate(first);
    }

    pub(super) fn emit_updated(&mut self, id: NodeId) {
        if self.is_watched(id) {
            let node = &self[id];
            let (digests, tier) = (node.digests.to_vec(), node.memory.into());
            let priority = node.claims.priority();
            self.subscribers.send(Event::Updated { digests, tier, priority });
        }
    }

    /// Emits events for a chain that a store has taken. A block that is written again is not
    /// reported as stored a second time: it is an update if its priority has changed, and otherwise
    /// no event.
    pub fn emit_saved(&mut self, store: usize, chain: &Chain) {
        let Some(contents) = &chain.contents else { return };
        if contents.resets != self.resets || self.subscribers.is_empty() {
            return;
        }
        let (tier, priority) = (Tier::Store(store), chain.priority);
        let emitted = &mut self.saving.emitted;
        let record = |&digest| emitted.insert((store, contents.resets, digest), priority);
        let previous: Vec<_> = chain.keys.iter().map(record).collect();
        let mut first = 0;
        for run in previous.chunk_by(|left, right| left == right) {
            let end = first + run.len();
            let digests = chain.keys[first..end].to_vec();
            let tokens = first * self.tokens_per_block..end * self.tokens_per_block;
            match run[0] {
                None => self.subscribers.send(Event::Stored {
                    digests,
                    parent: chain.parents[first],
                    media: (contents.media.iter().filter(|span| tokens.contains(&span.start)))
                        .map(|span| Media {
                            start: span.start - tokens.start,
                            end: span.end - tokens.start,
                            digest: span.digest.clone(),
                        })
                        .collect(),
                    tokens: contents.tokens[tokens].to_vec(),
                    scope: Arc::clone(&contents.scope),
                    tier,
                    priority,
                }),
                Some(old) if old == priority => {}
                Some(_) => self.subscribers.send(Event::Updated { digests, tier, priority }),
            }
            first = end;
        }
    }

    pub fn emit_lost(&mut self, store: usize, digests: Vec<Digest>) {
        if !self.subscribers.is_empty() && !digests.is_empty() {
            for &digest in &digests {
                self.saving.emitted.remove(&(store, self.resets, digest));
            }
            self.subscribers.send(Event::Removed { digests, tier: Tier::Store(store) });
        }
    }

    /// The digest of each block of a prompt.
    pub fn digests_of(&self, scope: &Scope, tokens: &[Token]) -> Vec<Digest> {
        digest::of_blocks(
            digest::of_scope(&self.identity, scope),
            tokens,
            self.tokens_per_block,
            &self.media_ids,
        )
    }

    /// The digests of the blocks after `prefix_node`, or none if `prefix_node` has no digests
    /// itself.
    pub fn digests_after(&self, prefix_node: NodeId, tokens: &[Token]) -> Vec<Digest> {
        let node = &self[prefix_node];
        match node.digests.last() {
            _ if !(node.public && self.needs_digests()) => Vec::new(),
            Some(&last) => digest::of_blocks(
                last,
                &tokens[node.end()..],
                self.tokens_per_block,
                &self.media_ids,
            ),
            None => self.digests_of(&node.scope, tokens),
        }
    }

    pub fn needs_digests(&self) -> bool {
        !self.subscribers.is_empty() || self.saving.min_priority.is_some()
    }

    fn is_watched(&self, id: NodeId) -> bool {
        !self.subscribers.is_empty() && self[id].public
    }

    /// The public nodes that have blocks, parents first, in a deterministic order.
    fn public_nodes(&self) -> Vec<NodeId> {
        let mut roots: Vec<_> = self.roots.values().copied().collect();
        roots.sort_unstable();
        roots.into_iter().flat_map(|root| self.subtree(root).into_iter().skip(1)).collect()
    }

    fn contents(&self) -> impl Iterator<Item = Event> {
        self.public_nodes().into_iter().map(|id| self.stored(id, 0))
    }

    fn stored(&self, id: NodeId, first: usize) -> Event {
        let node = &self[id];
        let (tokens, media) = self.plain_tokens(id, first..node.length(self.tokens_per_block));
        Event::Stored {
            digests: node.digests[first..].to_vec(),
            parent: self.digest_before(id, first),
            tokens,
            media,
            scope: Arc::clone(&node.scope),
            tier: node.memory.into(),
            priority: node.claims.priority(),
        }
    }

    fn compute_digests(&mut self, id: NodeId, first: usize) {
        let before = self.digest_before(id, first);
        let tokens = &self.tokens_of(id, first..self[id].length(self.tokens_per_block));
        let node = &mut self.nodes[id];
        let before = before.unwrap_or_else(|| digest::of_scope(&self.identity, &node.scope));
        node.digests.extend(&digest::of_blocks(
            before,
            tokens,
            self.tokens_per_block,
            &self.media_ids,
        ));
    }

    pub(super) fn digest_before(&self, id: NodeId, block: usize) -> Option<Digest> {
        let node = &self[id];
        node.digests[..block].last().or_else(|| self[node.parent?].digests.last()).copied()
    }
}
