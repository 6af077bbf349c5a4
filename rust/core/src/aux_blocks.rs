//! Auxiliary blocks: the sliding-window blocks and recurrent states that are cached beside the
//! tree.
//!
//! A sequence needs all its full-attention blocks, so those are locked and evicted by path. But it
//! needs only some of a window's blocks and one state, and the others can be evicted while it runs.
//! So each of these is an *aux block* with locks of its own. A node holds weak references to its
//! aux blocks: a lookup of an evicted one fails, so eviction does not have to update the node.

use std::collections::BTreeSet;
use std::ops::Index;

use slotmap::SlotMap;

use crate::checkpoint::Checkpoint;
use crate::tier::{Memory, Space};
use crate::{BlockId, Priority, Unused};

slotmap::new_key_type! {
    /// Names an aux block. The default names none.
    pub(crate) struct AuxId;
}

#[derive(Debug)]
pub(crate) struct AuxBlock {
    /// The window that the block belongs to, or `None` for a state.
    pub window: Option<usize>,
    /// A window block's index in the sequence, or a state's position.
    pub index: usize,

    pub memory: Memory,
    /// One block for each group of the window, or the slot of a state.
    pub blocks: Vec<BlockId>,
    /// The host copies of `blocks`, if they are on the device and have a swap lock.
    pub backup: Vec<BlockId>,

    /// Whether lookups can find the block, so that it stays cached without a lock.
    pub public: bool,
    pub pins: u32,
    pub swap_locks: u32,

    pub priority: Priority,
    /// The checkpoint that needs the block. Blocks that none needs are evicted first.
    pub checkpoint: Checkpoint,
    /// The eviction policy's count of releases when the block was last unlocked.
    pub release: u64,
    /// Whether the block is queued to be written to the stores.
    pub is_unsaved: bool,
}

impl AuxBlock {
    /// Creates a private aux block on the device, pinned by the caller.
    pub fn new(window: Option<usize>, index: usize, blocks: Vec<BlockId>) -> Self {
        Self {
            window,
            index,
            memory: Memory::Device,
            blocks,
            backup: Vec::new(),
            public: false,
            pins: 1,
            swap_locks: 0,
            priority: crate::DEFAULT_PRIORITY,
            checkpoint: Checkpoint::None,
            release: 0,
            is_unsaved: false,
        }
    }

    pub fn space(&self) -> Space {
        if self.window.is_some() { Space::Blocks } else { Space::States }
    }

    pub fn is_checkpoint(&self) -> bool {
        self.checkpoint != Checkpoint::None
    }

    /// Whether eviction may take it now.
    pub fn is_idle(&self) -> bool {
        self.pins == 0 && self.public && (self.memory == Memory::Device || self.swap_locks == 0)
    }

    pub fn is_live(&self) -> bool {
        self.pins > 0 && self.memory == Memory::Device
    }

    pub fn has_host_copy(&self) -> bool {
        self.memory == Memory::Host || !self.backup.is_empty()
    }

    /// Among blocks that were released together, the last position goes first. But of the snapshots
    /// that no checkpoint needs yet, the latest serve a turn that has lost its answer's end.
    fn rank(&self, id: AuxId) -> Rank {
        let (is_checkpoint, index) = (self.is_checkpoint(), self.index as isize);
        let order = if is_checkpoint || self.window.is_some() { -index } else { index };
        (self.priority, is_checkpoint, self.release, order, id)
    }
}

/// The order of eviction: see [`AuxBlock::rank`].
type Rank = (Priority, bool, u64, isize, AuxId);

#[derive(Debug, Default)]
struct Idle {
    queue: BTreeSet<Rank>,
    blocks: usize,
}

/// All aux blocks, and an index of the idle ones.
#[derive(Debug)]
pub(crate) struct AuxBlocks {
    aux_blocks: SlotMap<AuxId, AuxBlock>,
    /// The idle blocks, by space and memory.
    idle: [[Idle; 2]; 2],
    /// For each window, its pinned and its unpinned blocks on the device.
    device_blocks: Vec<[usize; 2]>,
}

impl Index<AuxId> for AuxBlocks {
    type Output = AuxBlock;

    fn index(&self, id: AuxId) -> &AuxBlock {
        &self.aux_blocks[id]
    }
}

impl AuxBlocks {
    pub fn new(windows: usize) -> Self {
        let device_blocks = vec![[0; 2]; windows];
        Self { aux_blocks: SlotMap::with_key(), idle: Default::default(), device_blocks }
    }

    pub fn len(&self) -> usize {
        self.aux_blocks.len()
    }

    pub fn get(&self, id: AuxId) -> Option<&AuxBlock> {
        self.aux_blocks.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (AuxId, &AuxBlock)> {
        self.aux_blocks.iter()
    }

    pub fn idle_blocks(&self, space: Space, memory: Memory) -> usize {
        self.idle[space as usize][memory as usize].blocks
    }

    /// A window's live and its cached blocks on the device.
    pub fn device_blocks(&self, window: usize) -> [usize; 2] {
        self.device_blocks[window]
    }

    /// The idle aux block that is evicted first.
    pub fn lowest(&self, space: Space, memory: Memory) -> Option<AuxId> {
        self.idle[space as usize][memory as usize].queue.first().map(|rank| rank.4)
    }

    /// The sizes of the idle aux blocks that are unused, or that no checkpoint needs.
    pub fn unused(
        &self,
        space: Space,
        memory: Memory,
        unused: Unused,
    ) -> impl Iterator<Item = usize> {
        let queue = &self.idle[space as usize][memory as usize].queue;
        let mut rest = queue.range(..);
        std::iter::from_fn(move || {
            loop {
                let &(priority, is_checkpoint, release, _, id) = rest.next()?;
                if unused.includes(priority, if is_checkpoint { release } else { 0 }) {
                    return Some(self[id].blocks.len());
                }
                // The rest of this priority is no older.
                rest = queue.range((priority, true, u64::MAX, isize::MAX, id)..);
            }
        })
    }

    pub fn insert(&mut self, aux: AuxBlock) -> AuxId {
        let id = self.aux_blocks.insert(aux);
        self.count(id, true);
        id
    }

    pub fn remove(&mut self, id: AuxId) -> AuxBlock {
        self.count(id, false);
        self.aux_blocks.remove(id).expect("the aux block exists")
    }

    pub fn edit<T>(&mut self, id: AuxId, change: impl FnOnce(&mut AuxBlock) -> T) -> T {
        self.count(id, false);
        let result = change(&mut self.aux_blocks[id]);
        self.count(id, true);
        result
    }

    /// Enters an aux block in the counts and the index, or takes it out.
    fn count(&mut self, id: AuxId, enters: bool) {
        let aux = &self.aux_blocks[id];
        let change = |total: &mut usize| {
            *total = if enters { *total + aux.blocks.len() } else { *total - aux.blocks.len() };
        };
        if let (Some(window), Memory::Device) = (aux.window, aux.memory) {
            change(&mut self.device_blocks[window][usize::from(aux.pins == 0)]);
        }
        if aux.is_idle() {
            let idle = &mut self.idle[aux.space() as usize][aux.memory as usize];
            let rank = aux.rank(id);
            change(&mut idle.blocks);
            let is_consistent =
                if enters { idle.queue.insert(rank) } else { idle.queue.remove(&rank) };
            debug_assert!(is_consistent);
        }
    }
}
