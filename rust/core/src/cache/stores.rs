//! The core's side of the stores: which blocks to write, which to ask for, and inserting loaded
//! ones.
//!
//! The caller owns the stores. They have a record for each *part* of a block: part 0 is its
//! full-attention groups, then comes each window, and last the recurrent state at the block's end.
//! A loaded block joins the tree like any cached block, and the sequence then advances as far as it
//! can resume.

use super::{Cache, Prompt};
use crate::aux_blocks::AuxBlock;
use crate::checkpoint::Checkpoint;
use crate::error::require;
use crate::sequence::{Location, State};
use crate::tier::Memory::Device;
use crate::tier::Space::{Blocks, States};
use crate::tree::{BlockSource, LockKind, NodeId, PrefixLock, PrefixMatch, last_resumable};
use crate::{
    BlockId, Chain, Digest, Priority, RESERVED_BLOCK, Result, Scope, SequenceId, Token, Transfer,
    digest,
};

/// Names a prefix of whole blocks, for as long as they are cached.
#[derive(Clone, Copy, Debug)]
pub struct PrefixId(NodeId);

/// The blocks of a prompt to look up in the stores.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreLookup {
    /// The digests of the prompt's whole blocks that hold a token which may be reused.
    pub digests: Vec<Digest>,
    /// The number of leading blocks that are computed already, and need not be asked for.
    pub known_blocks: usize,
    /// The number of leading blocks whose part 0 is on the device already.
    pub matched_blocks: usize,
    /// The length of the hit if the stores had every block.
    pub max_tokens: usize,
}

impl StoreLookup {
    /// The store key of one part of the block at `index`.
    pub fn key(&self, part: usize, index: usize) -> Option<Digest> {
        self.digests.get(index).map(|&digest| digest::of_part(digest, part))
    }
}

/// Records that have been given blocks in the cache.
#[derive(Debug)]
#[non_exhaustive]
pub struct Supplied {
    /// The transfer in which the caller writes the records' bytes.
    pub transfer: Transfer,
    /// The blocks to write them to, record by record.
    pub blocks: Vec<BlockId>,
    /// The number of records.
    pub records: usize,
    /// The tokens that the sequence has gained.
    pub tokens: usize,
}

impl Cache {
    /// How many parts a block has.
    pub fn parts(&self) -> usize {
        1 + self.tree.layout.windows.len() + usize::from(self.tree.layout.has_state)
    }

    /// Returns the store lookup for a prompt whose first `known` tokens need no compute.
    pub fn store_lookup_for_prompt(
        &mut self,
        prompt: &Prompt,
        known: usize,
    ) -> Result<StoreLookup> {
        let tokens = self.tree_tokens(prompt)?;
        let found = self.tree.find_root(&prompt.scope).map(|root| self.tree.lookup(root, &tokens));
        Ok(self.new_store_lookup(
            &prompt.scope,
            &tokens,
            found,
            [prompt.max_reuse, known],
            prompt.partial_reuse,
        ))
    }

    /// Returns the store lookup for a sequence. It is empty for beams, and for a sequence whose
    /// blocks are private.
    pub fn store_lookup(&self, id: SequenceId) -> Result<StoreLookup> {
        let sequence = self.sequence(id)?;
        let (prefix_node, tokens) = (sequence.lock.prefix_node, &sequence.tokens);
        if !self.is_public(sequence) || sequence.beams.is_some() || tokens.is_empty() {
            return Ok(StoreLookup::default());
        }
        // With full attention alone, every match is resumable, so the sequence's own end is enough.
        let found = (!self.tree.layout.is_plain()).then(|| self.tree.lookup(prefix_node, tokens));
        Ok(self.new_store_lookup(
            &self.tree[prefix_node].scope,
            tokens,
            found,
            [sequence.max_reuse, sequence.computed],
            sequence.partial_reuse,
        ))
    }

    fn new_store_lookup(
        &self,
        scope: &Scope,
        tokens: &[Token],
        found: Option<PrefixMatch>,
        [max_reuse, known]: [usize; 2],
        partial_reuse: bool,
    ) -> StoreLookup {
        let tokens_per_block = self.config.tokens_per_block;
        let limit = if self.config.reuse { max_reuse.min(tokens.len() - 1) } else { 0 };
        let granularity = self.granularity(partial_reuse && !self.tree.layout.has_state);
        let max_tokens = limit - limit % granularity;
        let blocks = max_tokens.div_ceil(tokens_per_block).min(tokens.len() / tokens_per_block);
        let digests = self.tree.digests_of(scope, &tokens[..blocks * tokens_per_block]);
        let known_blocks = if known < max_tokens { known / tokens_per_block } else { blocks };
        let matched = found.map_or(0, |found| self.tree.device_tokens(found.node, found.end));
        let matched_blocks = (matched / tokens_per_block).clamp(known_blocks, blocks);
        StoreLookup { digests, known_blocks, matched_blocks, max_tokens }
    }

    /// Chooses the records to read. `present` says for each part which of the blocks after the
    /// known ones the stores have. Returns the length of the hit, and for each part the blocks to
    /// read.
    pub fn select(&self, lookup: &StoreLookup, present: &[Vec<bool>]) -> (usize, Vec<Vec<usize>>) {
        let (layout, tokens_per_block) = (&self.tree.layout, self.config.tokens_per_block);
        let known = lookup.known_blocks;
        let has = |part: usize, index: usize| {
            index < known
                || present.get(part).and_then(|found| found.get(index - known)) == Some(&true)
        };
        let blocks = (lookup.matched_blocks..).find(|&index| !has(0, index)).unwrap_or(0);
        let limit = (blocks * tokens_per_block).min(lookup.max_tokens);
        let state = self.parts() - 1;
        let last_state = |position: usize| {
            let mut ends = (known + 1..=position / tokens_per_block).rev();
            ends.find(|end| has(state, end - 1)).map_or(0, |end| end * tokens_per_block)
        };
        let has_aux = |window, index| has(1 + window, index);
        let tokens = last_resumable(layout, [tokens_per_block, 1, limit], has_aux, last_state);
        let blocks = tokens.div_ceil(tokens_per_block);
        if blocks <= known {
            return (0, Vec::new());
        }
        let mut reads = vec![(lookup.matched_blocks..blocks).collect()];
        for kind in &layout.windows {
            reads.push(kind.needed(tokens, blocks).filter(|&index| index >= known).collect());
        }
        reads.extend(layout.has_state.then(|| vec![blocks - 1]));
        (tokens, reads)
    }

    /// For each part, the known blocks that a store must have for the later blocks to be usable.
    pub fn known_parts(&self, lookup: &StoreLookup) -> Vec<Vec<usize>> {
        let known = lookup.known_blocks;
        let position = known * self.config.tokens_per_block;
        let windows =
            self.tree.layout.windows.iter().map(|kind| kind.needed(position, known).collect());
        [(0..known).collect()].into_iter().chain(windows).collect()
    }

    /// Allocates and publishes one part of some of a sequence's blocks, given by index and digest
    /// in ascending order. The blocks of part 0 must be consecutive, and be supplied before other
    /// parts.
    ///
    /// It takes fewer if the device is short of room, and none if the sequence has changed since
    /// the lookup.
    pub fn supply(
        &mut self,
        id: SequenceId,
        part: usize,
        blocks: &[(usize, Digest)],
    ) -> Result<Option<Supplied>> {
        require!(part < self.parts(), "a block has no part {part}");
        require!(blocks.is_sorted_by(|left, right| left.0 < right.0), "the blocks must ascend");
        let sequence = self.sequence(id)?;
        let is_ready = sequence.state == State::Idle && sequence.location == Location::Device;
        let is_public = self.is_public(sequence) && sequence.beams.is_none();
        if !is_ready || !is_public || self.is_asleep || blocks.is_empty() {
            return Ok(None);
        }
        self.require_fit(sequence)?;
        let found = self.tree.lookup(sequence.lock.prefix_node, &sequence.tokens);
        let before = sequence.computed;
        let taken = match part {
            0 => self.supply_nodes(id, found, blocks),
            _ => self.supply_aux_blocks(id, found, part - 1, blocks),
        };
        let tokens = self.sequences[id].computed - before;
        self.count_hit(id, tokens);
        self.update_peak();
        let supplied = taken.zip(self.tree.pool.transfers.take());
        Ok(supplied.map(|((records, blocks), transfer)| Supplied {
            transfer,
            blocks,
            records,
            tokens,
        }))
    }

    fn supply_nodes(
        &mut self,
        id: SequenceId,
        found: PrefixMatch,
        wanted: &[(usize, Digest)],
    ) -> Option<(usize, Vec<BlockId>)> {
        let (tokens_per_block, full) = (self.config.tokens_per_block, self.tree.layout.full);
        let (sequence, tree, first) = (&self.sequences[id], &mut self.tree, wanted[0].0);
        if first > tree.device_tokens(found.node, found.end) / tokens_per_block {
            return None;
        }
        let mut lock = tree.split_at_token(found.node, first * tokens_per_block);
        let tokens = sequence.tokens.get(..(first + wanted.len()) * tokens_per_block)?;
        if !tree
            .digests_after(lock.prefix_node, tokens)
            .iter()
            .eq(wanted.iter().map(|(_, digest)| digest))
        {
            return None;
        }
        tree.acquire(lock, LockKind::Pin, &sequence.retention_map);
        let count = tree
            .available(Blocks, Device)
            .checked_div(full)
            .map_or(wanted.len(), |room| room.min(wanted.len()));
        let blocks = tree.allocate(count * full);
        if count > 0 {
            tree.pool.transfers.write(&blocks);
            let table = |group| {
                let own = blocks.iter().skip(group).step_by(full).copied();
                std::iter::repeat_n(RESERVED_BLOCK, first).chain(own).collect()
            };
            let tables = &mut (0..full).map(table).collect::<Vec<_>>();
            let (tokens, retention_map) =
                (&tokens[..(first + count) * tokens_per_block], &sequence.retention_map);
            let source =
                BlockSource { tokens, tables, retention_map, is_saved: true, is_private: false };
            lock =
                PrefixLock { prefix_node: tree.publish(lock.prefix_node, source), borrowed: None };
            self.catch_up(id);
        }
        self.tree.release(lock, LockKind::Pin, &self.sequences[id].retention_map);
        (count > 0).then_some((count, blocks))
    }

    /// Supplies the blocks of one window, or recurrent states if `window` is past the last window.
    fn supply_aux_blocks(
        &mut self,
        id: SequenceId,
        found: PrefixMatch,
        window: usize,
        wanted: &[(usize, Digest)],
    ) -> Option<(usize, Vec<BlockId>)> {
        let (tokens_per_block, tree) = (self.config.tokens_per_block, &mut self.tree);
        let path = tree.path_from_root(found.node);
        let is_there = |&&(index, digest): &&(usize, Digest)| {
            let node =
                tree.node_at(&path, index.saturating_mul(tokens_per_block)).map(|id| &tree[id]);
            index < found.end / tokens_per_block
                && node.is_some_and(|node| {
                    node.digests.get(index - node.start / tokens_per_block) == Some(&digest)
                })
        };
        let wanted = &wanted[..wanted.iter().take_while(is_there).count()];
        let last =
            tree.split_at_token(found.node, (wanted.last()?.0 + 1) * tokens_per_block).prefix_node;
        let kind = tree.layout.windows.get(window);
        let (space, size) = kind.map_or((States, 1), |kind| (Blocks, kind.groups.len()));
        tree.lock(last, LockKind::Pin);
        let count = wanted.len().min(tree.available(space, Device) / size);
        tree.make_room(space, Device, count * size);
        let (blocks, path) =
            (tree.pool.take(space, Device, count * size), tree.path_from_root(last));
        let mut aux_blocks = Vec::new();
        for (&(index, _), own) in wanted.iter().zip(blocks.chunks(size)) {
            tree.pool.transfers.write(own);
            let node =
                tree.node_at(&path, index * tokens_per_block).expect("the block is on the path");
            let aux = if space == Blocks {
                tree.attach_window_block(node, window, index, own.to_vec())
            } else {
                let state = AuxBlock::new(None, (index + 1) * tokens_per_block, own.to_vec());
                let state = tree.aux_blocks.insert(state);
                tree.attach_snapshot(node, state);
                state
            };
            tree.mark(aux, Checkpoint::Turn);
            aux_blocks.push(aux);
        }
        if count > 0 {
            self.catch_up(id);
        }
        aux_blocks.into_iter().for_each(|aux| self.tree.unlock_aux(aux, LockKind::Pin));
        self.tree.unlock(last, LockKind::Pin);
        (count > 0).then_some((count, blocks))
    }

    /// Advances a sequence to the last position that it can resume from on the device.
    fn catch_up(&mut self, id: SequenceId) {
        let (sequence, tree) = (&self.sequences[id], &self.tree);
        let found = tree.lookup(sequence.lock.prefix_node, &sequence.tokens);
        let found = PrefixMatch { end: tree.device_tokens(found.node, found.end), ..found };
        let computed =
            self.reusable(&sequence.tokens, sequence.max_reuse, sequence.partial_reuse, found);
        if computed > sequence.computed {
            self.move_to(id, found.node, computed);
        }
    }

    /// Takes published records that wait for the stores, until they add up to `bytes`.
    /// `record_bytes` is the size of each part's record. The caller copies them out as the returned
    /// transfer, which has no other copies.
    pub fn take_unsaved(
        &mut self,
        bytes: usize,
        record_bytes: &[usize],
    ) -> Result<Option<(Transfer, Vec<Chain>)>> {
        let is_valid = record_bytes.len() == self.parts() && !record_bytes.contains(&0);
        require!(is_valid, "{record_bytes:?} are not the sizes of {} parts", self.parts());
        let chains = self.tree.take_unsaved(bytes, record_bytes);
        Ok(self.tree.pool.transfers.take().map(|transfer| (transfer, chains)))
    }

    /// Names a sequence's whole blocks, without locking them.
    pub fn prefix(&self, id: SequenceId) -> Result<PrefixId> {
        Ok(PrefixId(self.sequence(id)?.lock.prefix_node))
    }

    /// Queues a prefix's blocks from `first_block` on for the stores again, because a store that
    /// takes `min_priority` lacks them. It does nothing once the prefix has been evicted.
    pub fn save_again(&mut self, prefix: PrefixId, first_block: usize, min_priority: Priority) {
        let start = first_block.saturating_mul(self.config.tokens_per_block);
        self.tree.save_again(prefix.0, start, min_priority);
    }

    /// Tells subscribers that a store has taken a chain of part 0, unless the chain predates a
    /// reset.
    pub fn emit_saved(&mut self, store: usize, chain: &Chain) {
        self.tree.emit_saved(store, chain);
    }

    /// Tells subscribers that a store has lost blocks.
    pub fn emit_lost(&mut self, store: usize, digests: Vec<Digest>) {
        self.tree.emit_lost(store, digests);
    }
}
