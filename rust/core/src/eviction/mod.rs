//! Which unpinned leaf goes next: the one that was released longest ago.

use std::collections::BTreeSet;

use crate::tree::{Node, NodeId};

#[derive(Debug, Default)]
pub(crate) struct Lru(BTreeSet<(u64, NodeId)>);

impl Lru {
    pub fn insert(&mut self, id: NodeId, node: &Node) {
        self.0.insert((node.released, id));
    }

    pub fn remove(&mut self, id: NodeId, node: &Node) {
        self.0.remove(&(node.released, id));
    }

    pub fn contains(&self, id: NodeId, node: &Node) -> bool {
        self.0.contains(&(node.released, id))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn victim(&self) -> Option<NodeId> {
        self.0.first().map(|&(_, id)| id)
    }
}
