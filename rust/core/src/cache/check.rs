//! The invariants of the whole cache, for tests and simulations.

use super::Cache;
use crate::sequence::{Location, State};
use crate::tier::Memory::{Device, Host};
use crate::tier::Space;
use crate::{BlockId, DEFAULT_PRIORITY, RESERVED_BLOCK, Sequence};

impl Cache {
    /// Checks that the tree, the pool and the sequences agree. It takes time in proportion to the
    /// size of the pool.
    ///
    /// # Panics
    /// If an invariant is broken. That is a bug in this crate, whatever calls came before.
    pub fn check_invariants(&self) {
        let holders = self.sequences.values();
        let mut blocks = self
            .tree
            .check(holders.flat_map(|seq| seq.lock.nodes().map(|id| (id, seq.lock_kind()))));
        let aux_blocks = self
            .sequences
            .values()
            .flat_map(|seq| seq.locked_aux_blocks().map(|id| (id, seq.lock_kind())));
        let unattached = self.sequences.values().map(|sequence| sequence.checkpoints.unattached);
        self.tree.check_aux_blocks(aux_blocks, unattached, &mut blocks);
        for entry in self.steps.values().flat_map(|step| &step.entries) {
            blocks[Device as usize].extend(entry.new_slots(self.config.blocks));
        }
        for sequence in self.sequences.values() {
            let memory = if sequence.is_suspended() { Host } else { Device };
            blocks[memory as usize].extend(self.check_sequence(sequence));
            blocks[Device as usize].extend(sequence.duplicates.iter().map(|own| own.block));
        }
        for gather in &self.gathers {
            blocks[Device as usize].extend(gather.kept.iter().chain(&gather.spare));
        }

        for (memory, mut blocks) in [Device, Host].into_iter().zip(blocks) {
            let mut last = 0;
            blocks.retain(|&block| block != RESERVED_BLOCK);
            for allocator in Space::BOTH.map(|space| self.tree.pool.allocator(space, memory)) {
                let mut free = Vec::new();
                assert!(
                    allocator.take(allocator.free(), &mut free) && !allocator.take(1, &mut free)
                );
                allocator.give(&free);
                free.iter_mut().for_each(|block| *block += last);
                assert!(
                    memory == Host
                        || free.iter().all(|&block| self.priority(block) == DEFAULT_PRIORITY)
                );
                blocks.extend(free);
                last += allocator.capacity() as BlockId;
            }
            blocks.sort_unstable();
            let pool = 1..=last;
            assert!(blocks.into_iter().eq(pool), "each block has exactly one owner");
        }

        let sequences = || self.sequences.values();
        for sequence in sequences() {
            let is_busy = matches!(sequence.state, State::Busy | State::Closing);
            assert!(is_busy || (sequence.reserved[0].is_none() && sequence.duplicates.is_empty()));
        }
        let busy = sequences().filter(|seq| matches!(seq.state, State::Busy | State::Closing));
        let uses = busy.map(|sequence| 1 + usize::from(sequence.reserved[1].is_some()));
        assert_eq!(
            uses.sum::<usize>(),
            self.steps.values().flat_map(|step| &step.entries).count() + self.gathers.len()
        );
        let widened = sequences().filter(|sequence| sequence.beams.is_some());
        assert_eq!(widened.count(), self.decoder.slots_in_use());
    }

    /// Returns the blocks that the sequence owns.
    fn check_sequence(&self, sequence: &Sequence) -> Vec<BlockId> {
        let tokens_per_block = self.config.tokens_per_block;
        let (shared, lock) = (sequence.shared_blocks, sequence.lock);
        assert!(sequence.computed <= sequence.known_tokens());
        assert_eq!(self.tree[lock.prefix_node].end(), shared * tokens_per_block);
        let last = lock.last();
        for node in self.tree.path(last).map(|id| &self.tree[id]) {
            let held = node.start..node.end().min(sequence.computed);
            assert_eq!(node.tokens.copy(0..held.len()), sequence.tokens[held]);
        }

        let mut held = vec![vec![RESERVED_BLOCK; shared + 1]; sequence.tables.len()];
        self.tree.read_blocks(last, 0, &mut held);
        for aux in sequence.aux_blocks.iter().map(|&id| &self.tree.aux_blocks[id]) {
            let tables = &mut held[self.tree.layout.windows[aux.window.unwrap()].groups.clone()];
            let blocks = aux.blocks.iter().filter(|_| aux.memory == Device);
            tables.iter_mut().zip(blocks).for_each(|(table, &block)| table[aux.index] = block);
        }
        let mut own = Vec::new();
        for (table, held) in sequence.tables.iter().zip(held) {
            for (&entry, &block) in table.iter().zip(&held[..shared]) {
                let is_off_device =
                    entry == RESERVED_BLOCK && sequence.location != Location::Device;
                assert!(is_off_device || entry == block, "a table starts with the tree's blocks");
            }
            own.extend(table[shared..].iter().filter(|&&block| block != held[shared]));
        }
        if sequence.state == State::Idle {
            let needed =
                self.tree.needed_window_blocks(last, sequence.computed, &Default::default());
            assert_eq!(sequence.aux_blocks, needed);
            let has_state = self.tree.layout.has_state && sequence.computed > 0;
            assert_eq!(sequence.states.len(), usize::from(has_state) * sequence.width());
        }
        if let Some(beams) = &sequence.beams {
            assert!(own.is_empty() && lock.borrowed.is_none());
            assert_eq!(self.decoder.rows(beams.decoder_slot).len(), beams.width());
            own.extend(beams.blocks());
            assert_eq!(own.len(), beams.held_blocks());
        } else if matches!(sequence.state, State::Idle | State::Ended) {
            assert_eq!(shared, sequence.computed / tokens_per_block);
            let blocks = sequence.tables[0].len() + usize::from(lock.borrowed.is_some());
            assert_eq!(blocks, sequence.computed.div_ceil(tokens_per_block));
        }
        own
    }
}
