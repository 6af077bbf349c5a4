//! Claims on the nodes of a path, and their expiry.
//!
//! A path is split wherever a sequence's claim changes, so a node has one priority. A node whose
//! highest claim will expire has one timer, so advancing the clock touches only the timers that are
//! due.

use super::{NodeId, Tree};
use crate::retention::{Claim, Claims, Retention, RetentionMap};
use crate::tier::Memory;

/// A deadline, as an integer that sorts in the same order, and the node to update then.
pub(super) type Timer = (i64, NodeId);

pub(super) fn timer(id: NodeId, claims: &Claims) -> Option<Timer> {
    let bits = claims.deadline_s()?.to_bits() as i64;
    Some((if bits < 0 { bits ^ i64::MAX } else { bits }, id))
}

impl Tree {
    /// Sets the time, and ends the claims that have run out.
    pub fn set_time(&mut self, now_s: f64) {
        self.now_s = now_s;
        while let Some(&(_, id)) = self.timers.first()
            && self[id].claims.deadline_s() <= Some(self.now_s)
        {
            self.edit_claims(id, |_| ());
        }
    }

    /// Maps the claims of a sequence that opens now to its blocks.
    pub fn retention_map(&self, retention: &Retention, prompt_tokens: usize) -> RetentionMap {
        retention.retention_map(prompt_tokens, self.tokens_per_block, self.epoch)
    }

    /// Makes a sequence's claims on the path to `id`, from position `start` on.
    pub(super) fn acquire_claims(
        &mut self,
        id: NodeId,
        start: usize,
        retention_map: &RetentionMap,
    ) {
        if !retention_map.is_empty() {
            self.edit_path(id, start, retention_map, |claims, claim| {
                if let Some(claim) = claim
                    && claims.can_be_changed_by(retention_map)
                {
                    claims.acquire(claim);
                }
            });
        }
    }

    /// Releases a sequence's claims on the path to `id`, which starts their durations.
    pub(super) fn release_claims(&mut self, id: NodeId, retention_map: &RetentionMap) {
        let now_s = self.now_s;
        if !retention_map.is_empty() {
            self.edit_path(id, 0, retention_map, |claims, claim| {
                if let Some(claim) = claim
                    && claims.can_be_changed_by(retention_map)
                {
                    claims.release(claim, now_s);
                }
            });
        }
    }

    /// Replaces all claims on the path to `id`, from position `start` on, by the given ones. No
    /// sequence holds the new claims.
    pub fn replace_claims(&mut self, id: NodeId, start: usize, retention_map: &RetentionMap) {
        self.epoch += 1;
        let (now_s, epoch) = (self.now_s, self.epoch);
        self.edit_path(id, start, retention_map, |claims, claim| {
            *claims = Claims::replacement(claim, now_s, epoch);
        });
    }

    /// Edits each node that ends after `start`, after splitting it so that one claim covers it.
    fn edit_path(
        &mut self,
        mut id: NodeId,
        start: usize,
        retention_map: &RetentionMap,
        edit: impl Fn(&mut Claims, Option<Claim>),
    ) {
        while self[id].end() > start {
            let (claim, span) = retention_map.span(self[id].end() - 1);
            let others = span.start.max(start).saturating_sub(self[id].start);
            let above = self.split_at_block(id, others / self.tokens_per_block);
            self.edit_claims(id, |claims| edit(claims, claim));
            id = above;
        }
    }

    /// Changes a node's claims, and updates its timer, its priority, its place in the stores' queue
    /// and the subscribers.
    pub(super) fn edit_claims(&mut self, id: NodeId, edit: impl FnOnce(&mut Claims)) {
        let node = &mut self.nodes[id];
        let before = node.claims.priority();
        if let Some(timer) = timer(id, &node.claims) {
            self.timers.remove(&timer);
        }
        self.idle.remove(id, node);
        edit(&mut node.claims);
        node.claims.expire(self.now_s);
        self.timers.extend(timer(id, &node.claims));
        self.idle.insert(id, node);
        let priority = node.claims.priority();
        if priority == before {
            return;
        }
        if node.memory == Memory::Device {
            self.pool.set_priority(&node.blocks, priority);
        }
        let is_higher = priority > node.unsaved.priority;
        self.set_aux_priority(id, priority);
        if is_higher {
            self.save_all(id, 0);
        }
        self.emit_updated(id);
    }
}
