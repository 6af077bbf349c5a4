//! The path-compressed radix tree, which owns every whole block that has been computed.
//!
//! A node is a run of blocks with its tokens, so a long match is a few `memcmp`s. No hash takes
//! part in a match, and nothing here recurses.
//!
//! A sequence pins the one node where its whole blocks end. The pin passes up only as far as the
//! first node that was pinned already, so moving it down by a block costs the same at any depth.
//! Blocks have no reference counts.
//!
//! Blocks that must not be reused are shared in the same way, through nodes that are not *public*:
//! their parent does not list them, and they are freed with their last pin. That one device serves
//! a cache without reuse, sequences that outlive a reset, and the partial block of a fork.

mod announce;
mod check;
mod claims;
mod evict;
mod history;
mod lookup;
mod node;
mod publish;
mod run;
mod supersede;

use std::collections::{BTreeSet, HashMap};
use std::iter::successors;
use std::ops::Index;
use std::sync::Arc;

use slotmap::SlotMap;

use crate::events::Subscribers;
use crate::eviction::{Ghosts, Leaves, Policy, Visit};
use crate::pool::Pool;
use crate::retention::{Epoch, Schedule};
use crate::{Config, Scope, Token};
use claims::{Timer, timer};
pub(crate) use lookup::{Found, common_prefix};
pub(crate) use node::{Node, NodeId};
pub(crate) use publish::Offer;

/// A point between two tokens of a path, which a sequence can hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hold {
    /// The node that ends with the last whole block before the point.
    pub anchor: NodeId,
    /// If the point lies inside a block that the tree owns: the node of that one block.
    pub borrowed: Option<NodeId>,
}

#[derive(Debug)]
pub(crate) struct Tree {
    pub pool: Pool,
    tokens_per_block: usize,
    groups: usize,
    nodes: SlotMap<NodeId, Node>,
    roots: HashMap<Arc<Scope>, NodeId>,
    /// The blocks of unpinned nodes.
    cached_blocks: usize,

    leaves: Leaves,
    policy: Policy,
    ghosts: Ghosts,
    timers: BTreeSet<Timer>,
    now_s: f64,
    epoch: Epoch,

    pub subscribers: Subscribers,
    /// What every digest is chained to.
    pub identity: Vec<u8>,
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl Tree {
    pub fn new(config: &Config, identity: Vec<u8>) -> Self {
        let Config { blocks, tokens_per_block, eviction, .. } = *config;
        Self {
            pool: Pool::new(blocks),
            tokens_per_block,
            groups: config.groups.len(),
            nodes: SlotMap::with_key(),
            roots: HashMap::new(),
            cached_blocks: 0,
            leaves: Leaves::default(),
            policy: Policy::new(eviction, blocks, tokens_per_block),
            ghosts: Ghosts::new(blocks),
            timers: BTreeSet::new(),
            now_s: 0.0,
            epoch: 0,
            subscribers: Subscribers::new(blocks, tokens_per_block),
            identity,
        }
    }

    pub fn cached_blocks(&self) -> usize {
        self.cached_blocks
    }

    /// The blocks that are free or that eviction can free.
    pub fn available_blocks(&self) -> usize {
        self.pool.allocator.free() + self.cached_blocks
    }

    /// The node and its ancestors, ending with the root.
    pub fn path(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        successors(Some(id), |&id| self[id].parent)
    }

    /// The node and all its public descendants, each after its parent.
    fn subtree(&self, id: NodeId) -> Vec<NodeId> {
        let (mut nodes, mut visited) = (vec![id], 0);
        while let Some(&id) = nodes.get(visited) {
            nodes.extend(self[id].children.values());
            visited += 1;
        }
        nodes
    }

    pub fn find_root(&self, scope: &Scope) -> Option<NodeId> {
        self.roots.get(scope).copied()
    }

    /// Makes a root, which the caller pins. It goes when it has neither pins nor children.
    pub fn new_root(&mut self, scope: Scope, public: bool) -> NodeId {
        let scope = Arc::new(scope);
        let root = self.nodes.insert(Node::new(Arc::clone(&scope), None, 0, public));
        if public {
            self.roots.insert(scope, root);
        }
        root
    }

    /// Pins a point, and makes a sequence's claims on the whole blocks before it.
    pub fn acquire(&mut self, hold: Hold, schedule: &Schedule) {
        self.pin(hold.anchor);
        self.hold_claims(hold.anchor, 0, schedule);
        hold.borrowed.into_iter().for_each(|id| self.pin(id));
    }

    /// Undoes `acquire`. The claims' durations start now.
    pub fn release(&mut self, hold: Hold, schedule: &Schedule) {
        self.let_go_of_claims(hold.anchor, schedule);
        hold.borrowed.into_iter().for_each(|id| self.unpin(id));
        self.unpin(hold.anchor);
    }

    pub fn pin(&mut self, id: NodeId) {
        let mut next = Some(id);
        while let Some(id) = next {
            let node = &mut self.nodes[id];
            if node.is_evictable() {
                self.leaves.remove(id, node);
            }
            node.pins += 1;
            if node.pins > 1 {
                return;
            }
            self.cached_blocks -= node.pool_blocks();
            next = node.parent;
        }
    }

    pub fn unpin(&mut self, id: NodeId) {
        let mut next = Some(id);
        while let Some(id) = next {
            let node = &mut self.nodes[id];
            node.pins -= 1;
            if node.pins > 0 {
                return;
            }
            next = node.parent;
            if node.public {
                if next.is_some() && node.stamp.is_none() {
                    // A rewind has dropped it before any release could stamp it.
                    node.stamp = Some(self.policy.release(&Visit::default(), 1));
                }
                self.cached_blocks += node.pool_blocks();
                self.settle(id);
            } else {
                self.discard(id);
            }
        }
    }

    /// Queues a public node that has just become an unpinned leaf, or drops such a root.
    fn settle(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        if node.pins > 0 || !node.children.is_empty() {
            return;
        }
        if node.parent.is_some() {
            self.leaves.insert(id, node);
        } else {
            self.roots.remove(&node.scope);
            self.nodes.remove(id);
        }
    }

    /// Frees a node that nothing refers to, with its blocks.
    fn discard(&mut self, id: NodeId) {
        let node = self.nodes.remove(id).expect("the node is in the tree");
        node.groups.iter().for_each(|group| self.pool.give(&group.blocks));
        if let Some(timer) = timer(id, &node.claims) {
            self.timers.remove(&timer);
        }
    }

    /// Takes a node out of its parent's list of children.
    fn unlink(&mut self, id: NodeId) -> NodeId {
        let parent = self[id].parent.expect("a root is nobody's child");
        let [node, above] = self.nodes.get_disjoint_mut([id, parent]).expect("both live");
        above.children.remove(key(&node.tokens, self.tokens_per_block));
        node.hide();
        parent
    }

    /// Returns the node that ends after the first `blocks` blocks of `id`, splitting it if need be.
    fn border(&mut self, id: NodeId, blocks: usize) -> NodeId {
        let tokens_per_block = self.tokens_per_block;
        let node = &mut self.nodes[id];
        if blocks * tokens_per_block >= node.tokens.len() {
            return id;
        }
        let parent = node.parent.expect("only a root has no parent");
        if blocks == 0 {
            return parent;
        }
        let mut front = node.split_front(blocks, tokens_per_block);
        if front.public {
            front.children.insert(key(&node.tokens, tokens_per_block).into(), id);
        }
        let front = self.nodes.insert(front);
        self.nodes[id].parent = Some(front);
        self.timers.extend(timer(front, &self[front].claims));
        let [node, above] = self.nodes.get_disjoint_mut([front, parent]).expect("both live");
        if node.public {
            let edge = above.children.get_mut(key(&node.tokens, tokens_per_block));
            *edge.expect("a public node is listed") = front;
        }
        front
    }

    /// Splits the path to `id` so that `position`, which lies on it, can be held. Pins nothing.
    pub fn cut(&mut self, id: NodeId, position: usize) -> Hold {
        let id = (self.path(id))
            .find(|&id| self[id].start < position || self[id].parent.is_none())
            .expect("a path ends with a root");
        let blocks = (position - self[id].start) / self.tokens_per_block;
        let borrowed =
            (!position.is_multiple_of(self.tokens_per_block)).then(|| self.border(id, blocks + 1));
        Hold { anchor: self.border(borrowed.unwrap_or(id), blocks), borrowed }
    }
}

/// The tokens of a run's first block.
fn key(tokens: &[Token], tokens_per_block: usize) -> &[Token] {
    &tokens[..tokens.len().min(tokens_per_block)]
}
