//! A node of the radix tree: a run of blocks with its tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::rope::Rope;
use super::run::Run;
use super::saving::Unsaved;
use crate::aux_blocks::AuxId;
use crate::eviction::{ConversationId, Span, Stamp};
use crate::fingerprint::Fingerprint;
use crate::retention::Claims;
use crate::tier::Memory;
use crate::{BlockId, Digest, Scope, Token};

slotmap::new_key_type! {
    /// Names a node. A node's id stays with the *end* of its run when the run is split.
    pub(crate) struct NodeId;
}

/// A run of whole blocks, or one partial block without children. The root of a scope has no blocks.
#[derive(Debug)]
pub(crate) struct Node {
    pub scope: Arc<Scope>,
    pub parent: Option<NodeId>,
    /// The public children by the tokens of their first block. In this order, the child that has
    /// most in common with a prompt is one of the prompt's two neighbours.
    pub children: BTreeMap<Box<[Token]>, NodeId>,
    /// The number of children on the device.
    pub device_children: u32,
    /// Whether a lookup can find the node. A private node lives only while it is locked.
    pub public: bool,
    /// The sequences that pin this node, plus its pinned children.
    pub pins: u32,
    /// The sequences that have a swap lock on this node, plus its children that have one.
    pub swap_locks: u32,

    /// The position of the first token. It lies on a block boundary.
    pub start: usize,
    pub tokens: Rope,
    pub memory: Memory,
    /// `[block * full groups + group]`, in that memory.
    pub blocks: Run<BlockId>,
    /// The host copies of `blocks`, if they are on the device and have a swap lock.
    pub backup: Run<BlockId>,
    /// `[block * windows + window]`: the window blocks. Any of them may have been evicted.
    pub aux_blocks: Run<AuxId>,
    /// Recurrent states by ascending position, after the node's start and up to its end. Any of
    /// them may have been evicted.
    pub snapshots: Vec<(usize, AuxId)>,
    /// The fingerprint of each block. A private node has none.
    pub fingerprints: Run<Fingerprint>,
    /// The digest of each block of a public node, while there is a subscriber or a store.
    pub digests: Run<Digest>,

    pub claims: Claims,
    /// `None` until its first release.
    pub stamp: Option<Stamp>,
    pub unsaved: Unsaved,
}

impl Node {
    /// A node that has no tokens yet, and no pins.
    pub fn new(scope: Arc<Scope>, parent: Option<NodeId>, start: usize, public: bool) -> Self {
        Self {
            scope,
            parent,
            children: BTreeMap::new(),
            device_children: 0,
            public,
            pins: 0,
            swap_locks: 0,
            start,
            tokens: Rope::default(),
            memory: Memory::Device,
            blocks: Run::default(),
            backup: Run::default(),
            aux_blocks: Run::default(),
            snapshots: Vec::new(),
            fingerprints: Run::default(),
            digests: Run::default(),
            claims: Claims::default(),
            stamp: None,
            unsaved: Unsaved::default(),
        }
    }

    /// The position after the last token.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    /// The length of its run in blocks.
    pub fn length(&self, tokens_per_block: usize) -> usize {
        self.tokens.len().div_ceil(tokens_per_block)
    }

    /// Whether it has blocks on the device, and a copy of them on the host.
    pub fn is_backed_up(&self) -> bool {
        self.swap_locks > 0 && self.memory == Memory::Device && self.parent.is_some()
    }

    /// Its window blocks and snapshots, some of which may have been evicted.
    pub fn aux_ids(&self) -> impl Iterator<Item = AuxId> {
        let snapshots = self.snapshots.iter().map(|&(_, snapshot)| snapshot);
        self.aux_blocks.iter().copied().chain(snapshots)
    }

    pub fn is_locked(&self) -> bool {
        self.pins > 0 || self.swap_locks > 0
    }

    /// Whether the node can be evicted from its memory, once its children there have been.
    pub fn is_idle(&self) -> bool {
        self.pins == 0 && self.public && (self.memory == Memory::Device || self.swap_locks == 0)
    }

    /// Whether it has blocks, and no child in its own memory.
    pub fn is_leaf(&self) -> bool {
        self.parent.is_some()
            && match self.memory {
                Memory::Device => self.device_children == 0,
                Memory::Host => self.children.is_empty(),
            }
    }

    /// Whether eviction may take from it now.
    pub fn is_evictable(&self) -> bool {
        self.is_idle() && self.is_leaf()
    }

    /// The conversation that alone has used the node, if there is one.
    pub fn conversation(&self) -> Option<ConversationId> {
        self.stamp?.conversation
    }

    /// The node as the eviction policy sees it.
    pub fn span(&self, tokens_per_block: usize) -> Span {
        let is_partial = self.tokens.len() < tokens_per_block;
        Span { blocks: self.length(tokens_per_block), is_partial, stamp: self.stamp }
    }

    /// Makes the node private, and drops the fields that only a public node has.
    pub fn make_private(&mut self) {
        self.public = false;
        self.children.clear();
        (self.device_children, self.fingerprints, self.digests, self.unsaved) = Default::default();
    }

    /// Removes the first `blocks` blocks, and returns them as a childless node in this one's place.
    pub fn split_front(&mut self, blocks: usize, tokens_per_block: usize) -> Self {
        let length = self.length(tokens_per_block);
        let front_of = |len: usize| len / length * blocks;
        let unsaved = self.unsaved.blocks.saturating_sub((length - blocks) as u32);
        self.unsaved.blocks -= unsaved;
        let end = self.start + blocks * tokens_per_block;
        let snapshots = self.snapshots.partition_point(|&(position, _)| position <= end);
        let front = Self {
            aux_blocks: self.aux_blocks.split_front(front_of(self.aux_blocks.len())),
            snapshots: self.snapshots.drain(..snapshots).collect(),
            device_children: u32::from(self.public && self.memory == Memory::Device),
            pins: self.pins.min(1),
            swap_locks: self.swap_locks.min(1),
            tokens: self.tokens.split_front(blocks * tokens_per_block),
            memory: self.memory,
            blocks: self.blocks.split_front(front_of(self.blocks.len())),
            backup: self.backup.split_front(front_of(self.backup.len())),
            fingerprints: self.fingerprints.split_front(front_of(self.fingerprints.len())),
            digests: self.digests.split_front(front_of(self.digests.len())),
            claims: self.claims.clone(),
            stamp: self.stamp,
            unsaved: Unsaved { blocks: unsaved, ..self.unsaved },
            ..Self::new(Arc::clone(&self.scope), self.parent, self.start, self.public)
        };
        self.start = front.end();
        front
    }

    /// Undoes `split_front`. Neither node may be locked.
    pub fn join_front(&mut self, front: Self) {
        (self.parent, self.start) = (front.parent, front.start);
        self.tokens.join_front(front.tokens);
        self.blocks.join_front(front.blocks);
        self.aux_blocks.join_front(front.aux_blocks);
        self.snapshots.splice(..0, front.snapshots);
        self.fingerprints.join_front(front.fingerprints);
        self.digests.join_front(front.digests);
    }
}
