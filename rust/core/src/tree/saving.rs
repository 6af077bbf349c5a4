//! The blocks that wait to be written to stores.
//!
//! Queued blocks are not locked: a block that is evicted before its turn is never written. So a
//! slow store delays nothing, and the queue is bounded by the pool.
//!
//! A store has a record for each *part* of a block: part 0 is its full groups, even if there are
//! none, then comes each window, and last the state at the block's end.

use std::collections::VecDeque;
use std::sync::Arc;

use super::events::EmittedPriorities;
use super::{NodeId, Tree};
use crate::aux_blocks::AuxId;
use crate::tier::Memory;
use crate::{BlockId, Digest, Media, Priority, Scope, Token, digest};

/// The blocks of one node that wait to be saved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Unsaved {
    /// How many of the node's blocks wait, counted from its end.
    pub blocks: u32,
    /// The priority that they are saved with. If the node's priority rises above it, they are saved
    /// again.
    pub priority: Priority,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiting {
    Node(NodeId),
    /// An aux block, with its block's digest, the priority to save it with, and its node's store
    /// limit.
    AuxBlock(AuxId, Digest, Priority, Priority),
}

#[derive(Debug, Default)]
pub(super) struct Saving {
    /// The lowest priority that any store takes, or `None` without stores.
    pub min_priority: Option<Priority>,
    /// The records that wait. Entries that no longer wait are removed lazily.
    pub queue: VecDeque<Waiting>,
    /// The records that were evicted while they waited.
    pub dropped_blocks: u64,
    /// The priorities of stored blocks that subscribers have been told.
    pub emitted: EmittedPriorities,
}

/// Records of one part, to be written to the stores.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chain {
    /// Which part of their blocks the records hold.
    pub part: usize,
    /// The key of each record.
    pub keys: Vec<Digest>,
    /// For each record, the key of the record without which it is unusable.
    pub parents: Vec<Option<Digest>>,
    /// The blocks' priority in memory, which decides which stores take them.
    pub memory_priority: Priority,
    /// The priority that a store keeps them at. A claim that expires does not raise it.
    pub priority: Priority,
    /// Whether `blocks` are the host's, and not the device's.
    pub on_host: bool,
    /// The blocks to read, record by record.
    pub blocks: Vec<BlockId>,
    /// The data for the blocks' events. Only part 0 has events.
    pub(crate) contents: Option<ChainContents>,
}

#[derive(Clone, Debug)]
pub(crate) struct ChainContents {
    pub tokens: Vec<Token>,
    pub media: Vec<Media>,
    pub scope: Arc<Scope>,
    pub resets: u64,
}

impl Tree {
    pub fn dropped_unsaved_blocks(&self) -> u64 {
        self.saving.dropped_blocks
    }

    /// Takes waiting records until they reach `bytes`, oldest first, and parents before children.
    pub fn take_unsaved(&mut self, mut bytes: usize, record_bytes: &[usize]) -> Vec<Chain> {
        let mut chains = Vec::new();
        while let Some(&waiting) = self.saving.queue.front().filter(|_| bytes > 0) {
            match waiting {
                _ if !self.still_waits(waiting) => {}
                Waiting::AuxBlock(id, digest, priority, limit) => {
                    bytes = bytes.saturating_sub(record_bytes[self.part_of(id)]);
                    self.take_aux(id, digest, priority, limit, &mut chains);
                }
                Waiting::Node(last) => {
                    let waits = self.path(last).take_while(|&id| self[id].unsaved.blocks > 0);
                    for id in waits.collect::<Vec<_>>().into_iter().rev() {
                        let unsaved = self[id].unsaved.blocks as usize;
                        let count = bytes.div_ceil(record_bytes[0]).min(unsaved);
                        chains.extend((count > 0).then(|| self.take_chain(id, count)));
                        bytes = bytes.saturating_sub(count * record_bytes[0]);
                        if count < unsaved {
                            return chains;
                        }
                    }
                }
            }
            self.saving.queue.pop_front();
        }
        chains
    }

    /// Queues again the blocks on the path to `id` from `start` on that have at least
    /// `min_priority`.
    pub fn save_again(&mut self, id: NodeId, start: usize, min_priority: Priority) {
        if !self.nodes.contains_key(id) {
            return;
        }
        let nodes: Vec<_> = self.path(id).take_while(|&id| self[id].end() > start).collect();
        for id in nodes.into_iter().rev() {
            if self[id].claims.priority() >= min_priority {
                self.save_all(id, start);
            }
        }
    }

    /// Queues every part of a node's whole blocks, from the position `start` on.
    pub(super) fn save_all(&mut self, id: NodeId, start: usize) {
        let (node, tokens_per_block) = (&self[id], self.tokens_per_block);
        let tokens = node.end() - node.start.max(start);
        self.mark_unsaved(id, tokens / tokens_per_block, node.claims.priority());
        let mut aux_blocks = self.aux_blocks_of(id);
        aux_blocks.sort_by_key(|&aux| self.part_of(aux));
        for aux in aux_blocks {
            let is_late = self.block_of(aux).is_some_and(|index| index >= start / tokens_per_block);
            if is_late
                && (self.aux_blocks[aux].window.is_some() || self.aux_blocks[aux].is_checkpoint())
            {
                self.save_aux(id, aux);
            }
        }
    }

    /// Queues a node's last `blocks` blocks, if any store takes their priority.
    pub(super) fn mark_unsaved(&mut self, id: NodeId, blocks: usize, priority: Priority) {
        // Blocks that wait already keep their priority, even if the node's has fallen since.
        let unsaved = &mut self.nodes[id].unsaved;
        unsaved.priority = priority.max(if unsaved.blocks > 0 { unsaved.priority } else { 0 });
        if blocks > 0 && self.is_to_be_saved(id) {
            let waited = self[id].unsaved.blocks;
            self.nodes[id].unsaved.blocks = waited.max(blocks as u32);
            if waited == 0 {
                self.queue_unsaved(Waiting::Node(id));
            }
        }
    }

    /// Queues one of a node's aux blocks, if it belongs to a whole block and any store takes it.
    pub fn save_aux(&mut self, id: NodeId, aux: AuxId) {
        let node = &self[id];
        let is_whole = node.tokens.len() >= self.tokens_per_block;
        if let Some(index) = self.block_of(aux).filter(|_| is_whole && self.is_to_be_saved(id)) {
            let digest = node.digests[index - node.start / self.tokens_per_block];
            if !self.aux_blocks.edit(aux, |aux| std::mem::replace(&mut aux.is_unsaved, true)) {
                let limit = self[id].claims.store_limit();
                self.queue_unsaved(Waiting::AuxBlock(
                    aux,
                    digest,
                    self.aux_blocks[aux].priority,
                    limit,
                ));
            }
        }
    }

    pub(super) fn queue_unsaved(&mut self, waiting: Waiting) {
        let mut queue = std::mem::take(&mut self.saving.queue);
        if queue.len() > 2 * (self.nodes.len() + self.aux_blocks.len()) {
            queue.retain(|&waiting| self.still_waits(waiting));
        }
        queue.push_back(waiting);
        self.saving.queue = queue;
    }

    fn is_to_be_saved(&self, id: NodeId) -> bool {
        let priority = self[id].claims.priority();
        self[id].public && self.saving.min_priority.is_some_and(|lowest| lowest <= priority)
    }

    fn still_waits(&self, waiting: Waiting) -> bool {
        match waiting {
            Waiting::Node(id) => self.nodes.get(id).is_some_and(|node| node.unsaved.blocks > 0),
            Waiting::AuxBlock(id, ..) => self.aux_blocks.get(id).is_some_and(|aux| aux.is_unsaved),
        }
    }

    fn part_of(&self, aux: AuxId) -> usize {
        1 + self.aux_blocks[aux].window.unwrap_or(self.layout.windows.len())
    }

    /// The index of the block that an aux block is a part of, or `None` for a state inside a block.
    fn block_of(&self, aux: AuxId) -> Option<usize> {
        let (aux, tokens_per_block) = (&self.aux_blocks[aux], self.tokens_per_block);
        match aux.window {
            Some(_) => Some(aux.index),
            None => {
                aux.index.is_multiple_of(tokens_per_block).then(|| aux.index / tokens_per_block - 1)
            }
        }
    }

    fn take_chain(&mut self, id: NodeId, count: usize) -> Chain {
        let (node, tokens_per_block) = (&self.nodes[id], self.tokens_per_block);
        let first = node.length(tokens_per_block) - node.unsaved.blocks as usize;
        let (keys, full) = (node.digests[first..][..count].to_vec(), self.layout.full);
        let earlier = keys[..count - 1].iter().copied().map(Some);
        let (tokens, media) = self.plain_tokens(id, first..first + count);
        let chain = Chain {
            part: 0,
            parents: [self.digest_before(id, first)].into_iter().chain(earlier).collect(),
            keys,
            memory_priority: node.unsaved.priority,
            priority: node.unsaved.priority.min(node.claims.store_limit()),
            on_host: node.memory == Memory::Host,
            blocks: node.blocks[first * full..][..count * full].to_vec(),
            contents: Some(ChainContents {
                tokens,
                media,
                scope: Arc::clone(&node.scope),
                resets: self.resets,
            }),
        };
        self.pool.transfers.read(if chain.on_host { &[] } else { &chain.blocks });
        self.nodes[id].unsaved.blocks -= count as u32;
        chain
    }

    fn take_aux(
        &mut self,
        id: AuxId,
        digest: Digest,
        lowest: Priority,
        limit: Priority,
        chains: &mut Vec<Chain>,
    ) {
        self.aux_blocks.edit(id, |aux| aux.is_unsaved = false);
        let (part, aux) = (self.part_of(id), &self.aux_blocks[id]);
        let (memory_priority, on_host) = (aux.priority.max(lowest), aux.memory == Memory::Host);
        let priority = memory_priority.min(limit);
        let is_alike = |last: &Chain| {
            (last.part, last.memory_priority, last.priority, last.on_host)
                == (part, memory_priority, priority, on_host)
        };
        if !chains.last().is_some_and(is_alike) {
            let (keys, parents, blocks) = Default::default();
            chains.push(Chain {
                part,
                keys,
                parents,
                memory_priority,
                priority,
                on_host,
                blocks,
                contents: None,
            });
        }
        let chain = chains.last_mut().expect("there is one now");
        chain.keys.push(digest::of_part(digest, part));
        chain.parents.push(Some(digest));
        chain.blocks.extend(&aux.blocks);
        self.pool.transfers.read(if on_host { &[] } else { &aux.blocks });
    }
}
