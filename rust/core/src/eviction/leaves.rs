//! The idle leaves of one memory, by priority, then by class, then in the order of their release.

use std::collections::{BTreeMap, BTreeSet};

use crate::tree::{Node, NodeId};
use crate::{Priority, Unused};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Leaf {
    pub release: u64,
    pub clock: u64,
    pub id: NodeId,
}

/// A queue of leaves for each priority and class. No queue is ever empty.
#[derive(Debug, Default)]
pub(crate) struct Leaves(BTreeMap<(Priority, u8), BTreeSet<Leaf>>);

impl Leaves {
    pub fn insert(&mut self, id: NodeId, node: &Node) {
        let (queue, leaf) = place(id, node);
        self.0.entry(queue).or_default().insert(leaf);
    }

    pub fn remove(&mut self, id: NodeId, node: &Node) {
        let (queue, leaf) = place(id, node);
        let leaves = self.0.get_mut(&queue).expect("the leaf is queued");
        leaves.remove(&leaf);
        if leaves.is_empty() {
            self.0.remove(&queue);
        }
    }

    pub fn contains(&self, id: NodeId, node: &Node) -> bool {
        let (queue, leaf) = place(id, node);
        self.0.get(&queue).is_some_and(|leaves| leaves.contains(&leaf))
    }

    pub fn len(&self) -> usize {
        self.0.values().map(BTreeSet::len).sum()
    }

    pub fn unused(&self, unused: Unused) -> impl Iterator<Item = NodeId> {
        self.0.iter().flat_map(move |(&(priority, _), leaves)| {
            let is_unused = move |leaf: &&Leaf| unused.includes(priority, leaf.release);
            leaves.iter().take_while(is_unused).map(|leaf| leaf.id)
        })
    }

    /// The oldest and the newest leaf of each class of the lowest priority, with the class.
    pub fn lowest_ends(&self) -> impl Iterator<Item = (u8, &Leaf)> {
        let lowest = self.0.keys().next().map(|&(priority, _)| priority);
        let queues = self.0.iter().take_while(move |((priority, _), _)| Some(*priority) == lowest);
        queues.flat_map(|(&(_, class), leaves)| {
            leaves.first().into_iter().chain(leaves.last()).map(move |leaf| (class, leaf))
        })
    }
}

fn place(id: NodeId, node: &Node) -> ((Priority, u8), Leaf) {
    let stamp = node.stamp.expect("an idle node has been released");
    ((node.claims.priority(), stamp.class), Leaf { release: stamp.release, clock: stamp.clock, id })
}
