//! Swapping a sequence out to the host, and loading a sequence's blocks to the device.
//!
//! A suspended sequence holds swap locks on its path, so a prefix that several of them share is on
//! the host only once. Its partial block becomes a node too. Only beams own host blocks directly.

use std::collections::HashSet;

use super::{Cache, Entry, StepId};
use crate::aux_blocks::AuxId;
use crate::retention::Claims;
use crate::sequence::Location;
use crate::tier::Memory::{Device, Host};
use crate::tier::Space::{Blocks, States};
use crate::tier::{Amount, Space};
use crate::tree::{LockKind, NodeId};
use crate::{BlockId, Error, RESERVED_BLOCK, Result, SequenceId, Transfer, TransferNumber};

/// The device blocks and slots that loading some sequences needs.
#[derive(Debug, Default)]
pub(super) struct LoadPlan {
    /// The sequences that are not wholly on the device yet.
    off_device: Vec<SequenceId>,
    /// The blocks and slots to load from the host.
    loads: Amount,
    /// The idle blocks and slots on the device that the load pins. They count as available until
    /// then.
    pins: Amount,
    /// The nodes that the sequences lock as whole blocks, up to the first that is live already.
    pub shared: HashSet<NodeId>,
}

impl LoadPlan {
    /// The available blocks and slots that the load uses up.
    pub fn total(&self) -> Amount {
        let mut total = self.loads;
        Space::BOTH.into_iter().for_each(|space| total[space] += self.pins[space]);
        total
    }
}

impl Cache {
    /// Moves a sequence's blocks to the host. Blocks that other sequences use stay on the device
    /// too.
    pub fn suspend(&mut self, id: SequenceId) -> Result<Option<Transfer>> {
        self.sequence(id)?.require_idle()?;
        self.make_host_room(&[id])?;
        self.swap_out(id);
        Ok(self.tree.pool.transfers.take())
    }

    /// Brings all of a sequence's computed blocks to the device, or none.
    pub fn restore(&mut self, id: SequenceId) -> Result<Option<Transfer>> {
        let sequence = self.sequence(id)?;
        if sequence.location == Location::Device {
            return Ok(None);
        }
        sequence.require_idle()?;
        self.require_fit(sequence)?;
        let load_plan = self.plan_load([id].into_iter());
        self.require_room(load_plan.total())?;
        let transfer = self.load_to_device(&load_plan);
        self.update_peak();
        Ok(transfer)
    }

    /// Empties the device so that its memory can be released, and refuses steps until
    /// [`wake_up`](Self::wake_up).
    ///
    /// Open sequences are suspended, and cached blocks are evicted as if their room were needed.
    pub fn sleep(&mut self) -> Result<Option<Transfer>> {
        if !self.steps.is_empty() || !self.gathers.is_empty() {
            return Err(Error::Busy);
        }
        let ids: Vec<_> = self.sequences.keys().collect();
        self.make_host_room(&ids)?;
        ids.into_iter().for_each(|id| self.swap_out(id));
        self.tree.make_room(Blocks, Device, self.config.blocks);
        self.tree.make_room(States, Device, self.config.state_slots);
        self.is_asleep = true;
        Ok(self.tree.pool.transfers.take())
    }

    /// Lets steps use the device again.
    pub fn wake_up(&mut self) {
        self.is_asleep = false;
    }

    /// The last transfer that must end before a sequence's shared blocks are read and its own
    /// blocks are written. It takes time in proportion to the number of blocks.
    pub fn awaited_transfer(&self, id: SequenceId) -> TransferNumber {
        let transfers = &self.tree.pool.transfers;
        let Some(sequence) = self.sequences.get(id).filter(|seq| seq.location == Location::Device)
        else {
            return 0;
        };
        let tables = || sequence.tables.iter().map(|table| table.split_at(sequence.shared_blocks));
        let sources = sequence
            .lock
            .borrowed
            .map(|node| &self.tree[node])
            .filter(|node| node.memory == Device);
        let aux_blocks =
            sequence.locked_aux_blocks().map(|aux| &self.tree.aux_blocks[aux].blocks[..]);
        let shared = tables().map(|(shared, _)| shared).chain(sources.map(|node| &*node.blocks));
        let read = shared.chain(aux_blocks).flatten();
        let beams = sequence.beams.iter().flat_map(|beams| beams.blocks());
        let written = tables().flat_map(|(_, own)| own).copied().chain(beams);
        let reads = read.map(|&block| transfers.before_reading(block));
        reads.chain(written.map(|block| transfers.before_writing(block))).max().unwrap_or(0)
    }

    /// The last transfer that must end before a step touches any of its blocks or state slots.
    pub fn awaited_by_step(&self, step: StepId) -> Result<TransferNumber> {
        let awaited = |entry: &Entry| {
            let slots = entry.states.iter().map(|[_, new]| new + self.config.blocks as BlockId);
            let writes = slots.map(|slot| self.tree.pool.transfers.before_writing(slot));
            writes.fold(self.awaited_transfer(entry.id), TransferNumber::max)
        };
        Ok(self
            .steps
            .get(step)
            .ok_or(Error::StaleStep)?
            .entries
            .iter()
            .map(awaited)
            .max()
            .unwrap_or(0))
    }

    /// Counts what the sequences lack on the device. A block that they share counts once.
    pub(super) fn plan_load(&self, ids: impl Iterator<Item = SequenceId>) -> LoadPlan {
        let off_device =
            ids.filter(|&id| self.sequences[id].location != Location::Device).collect();
        let (mut load_plan, mut borrowed) =
            (LoadPlan { off_device, ..LoadPlan::default() }, HashSet::new());
        let mut aux_blocks: HashSet<AuxId> = HashSet::new();
        let is_live = |id: NodeId| self.tree[id].memory == Device && self.tree[id].pins > 0;
        for sequence in load_plan.off_device.iter().map(|&id| &self.sequences[id]) {
            aux_blocks.extend(sequence.locked_aux_blocks());
            load_plan.loads[Blocks] +=
                sequence.beams.as_ref().map_or(0, |beams| beams.held_blocks());
            borrowed.extend(sequence.lock.borrowed);
            for id in self.tree.path(sequence.lock.prefix_node) {
                if !load_plan.shared.insert(id) || is_live(id) {
                    break;
                }
            }
        }
        let nodes = load_plan.shared.union(&borrowed).filter(|&&id| !is_live(id));
        let nodes =
            nodes.map(|&id| &self.tree[id]).map(|node| (Blocks, node.memory, node.blocks.len()));
        let aux_blocks =
            aux_blocks.iter().map(|&id| &self.tree.aux_blocks[id]).filter(|aux| !aux.is_live());
        for (space, memory, count) in
            nodes.chain(aux_blocks.map(|aux| (aux.space(), aux.memory, aux.blocks.len())))
        {
            match memory {
                Device => load_plan.pins[space] += count,
                Host => load_plan.loads[space] += count,
            }
        }
        load_plan
    }

    /// Loads sequences to the device, which must have room for the plan.
    pub(super) fn load_to_device(&mut self, load_plan: &LoadPlan) -> Option<Transfer> {
        load_plan.off_device.iter().for_each(|&id| self.pin_suspended(id));
        for space in Space::BOTH {
            self.tree.make_room(space, Device, load_plan.loads[space]);
        }
        load_plan.off_device.iter().for_each(|&id| self.load(id));
        self.tree.pool.transfers.take()
    }

    /// Pins the path of a suspended sequence, so that making room for the load cannot evict it.
    fn pin_suspended(&mut self, id: SequenceId) {
        let sequence = &mut self.sequences[id];
        if sequence.location == Location::Suspended {
            self.tree.change_lock_kind(sequence, LockKind::Swap, LockKind::Pin);
            sequence.location = Location::Loading;
        }
    }

    /// Loads a pinned sequence's blocks from the host. The caller has made room for them.
    fn load(&mut self, id: SequenceId) {
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        sequence.location = Location::Device;
        tree.load(sequence.lock.last());
        tree.read_blocks(sequence.lock.prefix_node, 0, &mut sequence.tables);
        sequence.locked_aux_blocks().for_each(|aux| tree.load_aux(aux));
        if let Some(beams) = &mut sequence.beams {
            let own = tree.pool.take(Blocks, Device, beams.held_blocks());
            let host = beams.replace_blocks(&own);
            tree.pool.transfers.load(&own, &host);
            tree.pool.give_to(Host, &host);
            let claim = sequence.retention_map.span(sequence.computed).0;
            tree.pool.set_priority(&own, Claims::held(claim).priority());
        }
        self.write_window_tables(id);
    }

    /// Frees the host blocks and slots that swapping these sequences out needs, or returns an
    /// error.
    fn make_host_room(&mut self, ids: &[SequenceId]) -> Result<()> {
        let (tree, mut needed) = (&mut self.tree, Amount::default());
        let (mut nodes, mut aux_blocks) = (HashSet::new(), HashSet::new());
        for sequence in ids.iter().map(|&id| &self.sequences[id]).filter(|seq| !seq.is_suspended())
        {
            let path = tree.without_backup(sequence.lock.last()).take_while(|&id| nodes.insert(id));
            needed[Blocks] += path.map(|id| tree[id].blocks.len()).sum::<usize>();
            needed[Blocks] += sequence.own_blocks();
            aux_blocks.extend(sequence.locked_aux_blocks());
        }
        for aux in
            aux_blocks.into_iter().map(|id| &tree.aux_blocks[id]).filter(|aux| !aux.has_host_copy())
        {
            needed[aux.space()] += aux.blocks.len();
        }
        let [available_blocks, available_slots] =
            Space::BOTH.map(|space| tree.available(space, Host));
        let (needed_blocks, total_blocks) = (needed[Blocks], self.config.host_blocks);
        let (needed_slots, total_slots) = (needed[States], self.config.host_state_slots);
        if needed_blocks > available_blocks {
            return Err(Error::HostFull { needed_blocks, available_blocks, total_blocks });
        }
        if needed_slots > available_slots {
            return Err(Error::SlotsFull {
                needed_slots,
                available_slots,
                total_slots,
                on_host: true,
            });
        }
        Space::BOTH.into_iter().for_each(|space| tree.make_room(space, Host, needed[space]));
        Ok(())
    }

    fn swap_out(&mut self, id: SequenceId) {
        if self.sequences[id].is_suspended() {
            return;
        }
        self.share_partial(id);
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        if let Some(beams) = &mut sequence.beams {
            let host = tree.pool.take(Blocks, Host, beams.held_blocks());
            let own = beams.replace_blocks(&host);
            tree.pool.transfers.offload(&own, &host);
            tree.pool.give(&own);
        }
        tree.back_up(sequence.lock.last());
        sequence.locked_aux_blocks().for_each(|aux| tree.back_up_aux(aux));
        tree.change_lock_kind(sequence, LockKind::Pin, LockKind::Swap);
        tree.free_device_copies(sequence.lock.last());
        sequence.locked_aux_blocks().for_each(|aux| tree.free_aux_device_copy(aux));
        sequence.tables.iter_mut().for_each(|table| table.fill(RESERVED_BLOCK));
        sequence.location = Location::Suspended;
    }
}
