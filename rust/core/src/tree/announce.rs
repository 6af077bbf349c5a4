//! The tree as events. Public nodes have digests while there is a subscriber, and only then.

use std::sync::Arc;

use super::run::Run;
use super::{NodeId, Tree};
use crate::events::Numbered;
use crate::{Digest, Event, SubscriberId, digest};

impl Tree {
    /// Adds a subscriber. If anything is cached, its first events say what.
    pub fn subscribe(&mut self, capacity: usize) -> SubscriberId {
        if self.subscribers.is_empty() {
            self.public_nodes().into_iter().for_each(|id| self.name_blocks(id, 0));
        }
        let backlog = self.contents().collect();
        self.subscribers.add(capacity, backlog)
    }

    pub fn unsubscribe(&mut self, id: SubscriberId) {
        let had_any = !self.subscribers.is_empty();
        self.subscribers.remove(id);
        if had_any && self.subscribers.is_empty() {
            self.nodes.values_mut().for_each(|node| node.digests = Run::default());
        }
    }

    /// The events that bring a mirror from any state to the present one.
    pub fn snapshot(&mut self, id: SubscriberId) -> Option<Vec<Numbered>> {
        if self.subscribers.is_empty() {
            return None;
        }
        let events = [Event::Cleared].into_iter().chain(self.contents()).collect();
        self.subscribers.skip_to(id, events)
    }

    /// Tells of a node's blocks from `first` on, which are new.
    pub(super) fn announce_stored(&mut self, id: NodeId, first: usize) {
        if self.is_watched(id) {
            self.name_blocks(id, first);
            self.subscribers.send(self.stored(id, first));
        }
    }

    /// Tells of a node's blocks from `first` on, which are about to go.
    pub(super) fn announce_removed(&mut self, id: NodeId, first: usize) {
        if self.is_watched(id) {
            let (digests, tier) = (self[id].digests[first..].to_vec(), self[id].groups[0].tier);
            self.nodes[id].digests.truncate(first);
            self.subscribers.send(Event::Removed { digests, tier });
        }
    }

    pub(super) fn announce_updated(&mut self, id: NodeId) {
        if self.is_watched(id) {
            let node = &self[id];
            let (digests, tier) = (node.digests.to_vec(), node.groups[0].tier);
            self.subscribers.send(Event::Updated {
                digests,
                tier,
                priority: node.claims.priority(),
            });
        }
    }

    fn is_watched(&self, id: NodeId) -> bool {
        !self.subscribers.is_empty() && self[id].public
    }

    /// The nodes that have blocks, parents first, in an order that no hash decides.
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
        Event::Stored {
            digests: node.digests[first..].to_vec(),
            parent: self.digest_before(id, first),
            tokens: node.tokens[first * self.tokens_per_block..].to_vec(),
            scope: Arc::clone(&node.scope),
            tier: node.groups[0].tier,
            priority: node.claims.priority(),
        }
    }

    fn name_blocks(&mut self, id: NodeId, first: usize) {
        let before = self.digest_before(id, first);
        let node = &mut self.nodes[id];
        let before = before.unwrap_or_else(|| digest::of_scope(&self.identity, &node.scope));
        let tokens = &node.tokens[first * self.tokens_per_block..];
        node.digests.extend(&digest::of_blocks(before, tokens, self.tokens_per_block));
    }

    fn digest_before(&self, id: NodeId, block: usize) -> Option<Digest> {
        let node = &self[id];
        node.digests[..block].last().or_else(|| self[node.parent?].digests.last()).copied()
    }
}
