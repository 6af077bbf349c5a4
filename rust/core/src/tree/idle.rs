//! The evictable nodes of each memory.

use std::collections::{BTreeSet, HashMap};

use super::{Node, NodeId};
use crate::eviction::{ConversationId, Leaves};
use crate::tier::Memory;

/// An index of the idle nodes. A node is removed before it changes, and inserted again after.
#[derive(Debug, Default)]
pub(super) struct Idle {
    blocks: [usize; 2],
    leaves: [Leaves; 2],
    /// The leaves of both memories that only one conversation has used. No set is empty.
    by_conversation: HashMap<ConversationId, BTreeSet<NodeId>>,
}

impl Idle {
    pub fn blocks(&self, memory: Memory) -> usize {
        self.blocks[memory as usize]
    }

    pub fn leaves(&self, memory: Memory) -> &Leaves {
        &self.leaves[memory as usize]
    }

    pub fn leaves_of(&self, conversation: ConversationId) -> impl Iterator<Item = NodeId> {
        self.by_conversation.get(&conversation).into_iter().flatten().copied()
    }

    /// The leaves of all conversations.
    pub fn own_leaves(&self) -> impl Iterator<Item = NodeId> {
        self.by_conversation.values().flatten().copied()
    }

    pub fn insert(&mut self, id: NodeId, node: &Node) {
        if node.is_idle() {
            self.blocks[node.memory as usize] += node.blocks.len();
            if node.is_leaf() {
                self.leaves[node.memory as usize].insert(id, node);
                if let Some(conversation) = node.conversation() {
                    self.by_conversation.entry(conversation).or_default().insert(id);
                }
            }
        }
    }

    /// Records that an idle node has lost `blocks` blocks, and is otherwise the same.
    pub fn shrink(&mut self, node: &Node, blocks: usize) {
        self.blocks[node.memory as usize] -= blocks;
    }

    pub fn remove(&mut self, id: NodeId, node: &Node) {
        if node.is_idle() {
            self.blocks[node.memory as usize] -= node.blocks.len();
            if node.is_leaf() {
                self.leaves[node.memory as usize].remove(id, node);
                if let Some(conversation) = node.conversation() {
                    let leaves = self.by_conversation.get_mut(&conversation).expect("it is listed");
                    leaves.remove(&id);
                    if leaves.is_empty() {
                        self.by_conversation.remove(&conversation);
                    }
                }
            }
        }
    }
}
