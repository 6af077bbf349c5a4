//! A node of the radix tree: a run of blocks with its tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::run::Run;
use crate::eviction::{Span, Stamp};
use crate::fingerprint::Fingerprint;
use crate::retention::Claims;
use crate::{BlockId, Digest, Scope, Tier, Token};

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

/// Whole blocks, or one partial block, which has no children. The root of a scope has no blocks.
#[derive(Debug)]
pub(crate) struct Node {
    pub scope: Arc<Scope>,
    pub parent: Option<NodeId>,
    /// The public children by the tokens of their first block. In this order, the child that has
    /// most in common with a prompt is one of the prompt's two neighbours.
    pub children: BTreeMap<Box<[Token]>, NodeId>,
    /// Whether a lookup can find it. A node that is not public lives only as long as its pins.
    pub public: bool,
    /// The sequences that hold this node, plus its pinned children.
    pub pins: u32,

    /// The position of the first token. It lies on a block border.
    pub start: usize,
    pub tokens: Run<Token>,
    pub groups: Box<[Residence]>,
    /// One for each block if it is public, and otherwise none.
    pub fingerprints: Run<Fingerprint>,
    /// Likewise, but only while there is a subscriber.
    pub digests: Run<Digest>,

    pub claims: Claims,
    /// `None` until its first release.
    pub stamp: Option<Stamp>,
}

impl Node {
    /// A node that has no tokens yet, and no pins.
    pub fn new(scope: Arc<Scope>, parent: Option<NodeId>, start: usize, public: bool) -> Self {
        Self {
            scope,
            parent,
            children: BTreeMap::new(),
            public,
            pins: 0,
            start,
            tokens: Run::default(),
            groups: Box::default(),
            fingerprints: Run::default(),
            digests: Run::default(),
            claims: Claims::default(),
            stamp: None,
        }
    }

    /// The position after the last token.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    /// The length of its run in blocks.
    pub fn blocks(&self, tokens_per_block: usize) -> usize {
        self.tokens.len().div_ceil(tokens_per_block)
    }

    /// The blocks of all groups together.
    pub fn pool_blocks(&self) -> usize {
        self.groups.iter().map(|group| group.blocks.len()).sum()
    }

    /// Whether eviction may take from it now.
    pub fn is_evictable(&self) -> bool {
        self.pins == 0 && self.children.is_empty() && self.parent.is_some()
    }

    /// What the eviction policy sees of it.
    pub fn span(&self, tokens_per_block: usize) -> Span {
        let is_partial = self.tokens.len() < tokens_per_block;
        Span { blocks: self.blocks(tokens_per_block), is_partial, stamp: self.stamp }
    }

    /// Drops what only a public node has.
    pub fn hide(&mut self) {
        self.public = false;
        self.children.clear();
        (self.fingerprints, self.digests) = Default::default();
    }

    /// Removes the first `blocks` blocks, and returns them as a childless node in this one's place.
    pub fn split_front(&mut self, blocks: usize, tokens_per_block: usize) -> Self {
        let residence = |group: &mut Residence| Residence {
            tier: group.tier,
            blocks: group.blocks.split_front(blocks),
        };
        let front = Self {
            pins: self.pins.min(1),
            tokens: self.tokens.split_front(blocks * tokens_per_block),
            groups: self.groups.iter_mut().map(residence).collect(),
            fingerprints: self.fingerprints.split_front(blocks.min(self.fingerprints.len())),
            digests: self.digests.split_front(blocks.min(self.digests.len())),
            claims: self.claims.clone(),
            stamp: self.stamp,
            ..Self::new(Arc::clone(&self.scope), self.parent, self.start, self.public)
        };
        self.start = front.end();
        front
    }
}
