//! The path-compressed radix tree, which owns every whole block that has been computed.
//!
//! A node is a run of blocks with its tokens, so a long match is a few `memcmp`s. No hash takes
//! part in a match, and nothing here recurses.
//!
//! Blocks that must not be reused are shared in the same way, through *private* nodes: their parent
//! does not list them, and they are freed with their last lock. Private nodes serve a cache without
//! reuse, sequences that outlive a reset, and the partial block of a fork.

mod aux_blocks;
mod check;
mod checkpoints;
mod claims;
mod conversations;
mod events;
mod evict;
mod history;
mod idle;
mod lock;
mod lookup;
mod migrate;
mod node;
mod publish;
mod resume;
mod rope;
mod run;
mod saving;
mod supersede;

use std::collections::{BTreeSet, HashMap};
use std::iter::successors;
use std::ops::{Index, Range};
use std::sync::Arc;

use slotmap::SlotMap;

use crate::aux_blocks::AuxBlocks;
use crate::events::Subscribers;
use crate::eviction::{Ghosts, Policy};
use crate::layers::Layout;
use crate::media::{Media, MediaIds};
use crate::pool::Pool;
use crate::retention::Epoch;
use crate::tier::{Memory, Space};
use crate::{Config, Priority, Scope, Token};
use claims::{Timer, timer};
pub(crate) use conversations::KnownPrefix;
use idle::Idle;
pub(crate) use lock::{LockKind, PrefixLock};
pub(crate) use lookup::{PrefixMatch, common_prefix};
pub(crate) use node::{Node, NodeId};
pub(crate) use publish::BlockSource;
pub(crate) use resume::last_resumable;
use rope::SparePieces;
pub use saving::Chain;
use saving::{Saving, Waiting};

#[derive(Debug)]
pub(crate) struct Tree {
    pub pool: Pool,
    pub tokens_per_block: usize,
    pub layout: Layout,
    nodes: SlotMap<NodeId, Node>,
    roots: HashMap<Arc<Scope>, NodeId>,
    pub aux_blocks: AuxBlocks,
    pub media_ids: MediaIds,

    idle: Idle,
    offload_min_priority: Priority,
    policy: Policy,
    ghosts: Ghosts,
    spare_pieces: SparePieces,
    timers: BTreeSet<Timer>,
    now_s: f64,
    epoch: Epoch,

    saving: Saving,
    pub subscribers: Subscribers,
    resets: u64,
    /// The cache's identity, which every digest is chained to.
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
        let Config { tokens_per_block, eviction, offload_min_priority, .. } = *config;
        // Blocks age and are remembered across both memories, as if those were one pool.
        let blocks = config.blocks + config.host_blocks;
        let layout = Layout::new(config);
        Self {
            pool: Pool::new(config),
            aux_blocks: AuxBlocks::new(layout.windows.len()),
            media_ids: MediaIds::default(),
            tokens_per_block,
            layout,
            nodes: SlotMap::with_key(),
            roots: HashMap::new(),
            idle: Idle::default(),
            offload_min_priority,
            policy: Policy::new(eviction, blocks, tokens_per_block),
            ghosts: Ghosts::new(blocks),
            spare_pieces: SparePieces::default(),
            timers: BTreeSet::new(),
            now_s: 0.0,
            epoch: 0,
            saving: Saving { min_priority: config.store_min_priority, ..Saving::default() },
            subscribers: Subscribers::new(blocks, tokens_per_block),
            resets: 0,
            identity,
        }
    }

    /// The number of blocks or slots that eviction can free.
    pub fn cached(&self, space: Space, memory: Memory) -> usize {
        let of_nodes = if space == Space::Blocks { self.idle.blocks(memory) } else { 0 };
        of_nodes + self.aux_blocks.idle_blocks(space, memory)
    }

    /// The number of blocks or slots that are free or evictable.
    pub fn available(&self, space: Space, memory: Memory) -> usize {
        self.pool.free(space, memory) + self.cached(space, memory)
    }

    /// Forgets the media ids that occur in no node, and in none of these other runs of tokens.
    pub fn sweep_media_ids<'a>(&mut self, others: impl Iterator<Item = &'a [Token]>) {
        let others: Vec<&[Token]> = others.collect();
        self.media_ids
            .sweep(self.nodes.values().flat_map(|node| node.tokens.pieces()).chain(others));
    }

    /// The tokens of some of a node's blocks.
    fn tokens_of(&self, id: NodeId, blocks: Range<usize>) -> Vec<Token> {
        let (tokens, tokens_per_block) = (&self[id].tokens, self.tokens_per_block);
        tokens
            .copy(blocks.start * tokens_per_block..tokens.len().min(blocks.end * tokens_per_block))
    }

    /// Like `tokens_of`, with the model's tokens in place of media ids, and the spans of those.
    fn plain_tokens(&self, id: NodeId, blocks: Range<usize>) -> (Vec<Token>, Vec<Media>) {
        let mut tokens = self.tokens_of(id, blocks);
        let media = self.media_ids.take_spans(&mut tokens);
        (tokens, media)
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

    /// Makes a root, which the caller pins. It is freed when it has neither locks nor children.
    pub fn new_root(&mut self, scope: Scope, public: bool) -> NodeId {
        let scope = Arc::new(scope);
        let root = self.nodes.insert(Node::new(Arc::clone(&scope), None, 0, public));
        if public {
            self.roots.insert(scope, root);
        }
        root
    }

    /// Changes a node, and keeps the index of idle nodes up to date.
    fn edit<T>(&mut self, id: NodeId, change: impl FnOnce(&mut Node) -> T) -> T {
        let node = &mut self.nodes[id];
        self.idle.remove(id, node);
        let result = change(node);
        self.idle.insert(id, node);
        result
    }

    /// Frees a node that nothing refers to, with its blocks.
    fn discard(&mut self, id: NodeId) {
        self.aux_blocks_of(id).into_iter().for_each(|aux| self.unpublish_aux(aux));
        let mut node = self.remove(id);
        self.pool.give_to(node.memory, &node.blocks);
        node.tokens.truncate(0, &mut self.spare_pieces);
    }

    fn remove(&mut self, id: NodeId) -> Node {
        let node = self.nodes.remove(id).expect("the node is in the tree");
        if let Some(timer) = timer(id, &node.claims) {
            self.timers.remove(&timer);
        }
        node
    }

    /// Takes a node out of its parent's list of children, and returns the parent.
    fn unlink(&mut self, id: NodeId) -> NodeId {
        let parent = self[id].parent.expect("a root is nobody's child");
        self.edit(id, Node::make_private);
        let [node, above] = self.nodes.get_disjoint_mut([id, parent]).expect("both live");
        self.idle.remove(parent, above);
        above.children.remove(node.tokens.key(self.tokens_per_block));
        above.device_children -= u32::from(node.memory == Memory::Device);
        self.idle.insert(parent, above);
        parent
    }

    /// Returns the node that ends after the first `blocks` blocks of `id`, splitting it if need be.
    fn split_at_block(&mut self, id: NodeId, blocks: usize) -> NodeId {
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
            front.children.insert(node.tokens.key(tokens_per_block).into(), id);
        }
        let front = self.nodes.insert(front);
        self.nodes[id].parent = Some(front);
        self.timers.extend(timer(front, &self[front].claims));
        if self[front].unsaved.blocks > 0 {
            self.queue_unsaved(Waiting::Node(front));
        }
        let [node, above] = self.nodes.get_disjoint_mut([front, parent]).expect("both live");
        if node.public {
            let edge = above.children.get_mut(node.tokens.key(tokens_per_block));
            *edge.expect("a public node is listed") = front;
        }
        front
    }

    /// Splits the path to `id` so that the prefix up to `position` can be locked. It locks nothing.
    pub fn split_at_token(&mut self, id: NodeId, position: usize) -> PrefixLock {
        let id = (self.path(id))
            .find(|&id| self[id].start < position || self[id].parent.is_none())
            .expect("a path ends with a root");
        let blocks = (position - self[id].start) / self.tokens_per_block;
        let borrowed = (!position.is_multiple_of(self.tokens_per_block))
            .then(|| self.split_at_block(id, blocks + 1));
        PrefixLock { prefix_node: self.split_at_block(borrowed.unwrap_or(id), blocks), borrowed }
    }
}

/// The tokens of a run's first block.
fn key(tokens: &[Token], tokens_per_block: usize) -> &[Token] {
    &tokens[..tokens.len().min(tokens_per_block)]
}
