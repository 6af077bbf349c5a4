//! A node of the radix tree: a run of blocks with its tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Scope;
use super::run::Run;
use crate::{BlockId, Tier, Token};

slotmap::new_key_type! {
    /// Names a node. A node's id stays with the *end* of its run when the run is split.
    pub(crate) struct NodeId;
}

/// Where one layer group keeps a node's blocks.
#[derive(Debug)]
pub(crate) struct Residence {
    pub tier: Tier,
    pub blocks: Run<BlockId>,
}

/// What a node hangs from.
#[derive(Debug)]
pub(crate) enum Parent {
    Node(NodeId),
    /// The node is the root of a scope, and has no blocks.
    Scope(Arc<Scope>),
}

/// Whole blocks, or one partial block. A partial block has no children.
#[derive(Debug)]
pub(crate) struct Node {
    pub parent: Parent,
    /// The public children by the tokens of their first block. In this order, the child that has
    /// most in common with a prompt is one of the prompt's two neighbours.
    pub children: BTreeMap<Box<[Token]>, NodeId>,
    /// The position of the first token. It lies on a block border.
    pub start: usize,
    pub tokens: Run<Token>,
    pub groups: Box<[Residence]>,
    /// The sequences that hold this node, plus its pinned children.
    pub pins: u32,
    /// Whether a lookup can find it. A node that is not public lives only as long as its pins.
    pub public: bool,
    /// The number of the release that last unpinned it, or 0 if none has.
    pub released: u64,
}

impl Node {
    pub fn parent(&self) -> Option<NodeId> {
        match self.parent {
            Parent::Node(parent) => Some(parent),
            Parent::Scope(_) => None,
        }
    }

    /// The position after the last token.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    /// The blocks of all groups together.
    pub fn pool_blocks(&self) -> usize {
        self.groups.iter().map(|group| group.blocks.len()).sum()
    }

    /// Whether eviction may take from it now.
    pub fn is_evictable(&self) -> bool {
        self.pins == 0 && self.children.is_empty() && self.parent().is_some()
    }

    /// Removes the first `blocks` blocks, and returns them as a childless node in this one's place.
    pub fn split_front(&mut self, blocks: usize, tokens_per_block: usize) -> Self {
        let start = self.start;
        self.start += blocks * tokens_per_block;
        Self {
            parent: Parent::Node(self.parent().expect("a root has no blocks to split")),
            children: BTreeMap::new(),
            start,
            tokens: self.tokens.split_front(blocks * tokens_per_block),
            groups: (self.groups.iter_mut())
                .map(|group| Residence {
                    tier: group.tier,
                    blocks: group.blocks.split_front(blocks),
                })
                .collect(),
            pins: self.pins.min(1),
            public: self.public,
            released: self.released,
        }
    }
}
