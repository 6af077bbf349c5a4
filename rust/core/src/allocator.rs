//! The lock-free block allocator: a Treiber stack that moves any number of blocks in one swap.
//!
//! Free blocks form a linked list through an array. `take` walks as many links as it needs and
//! moves the head past them. `give` links its blocks together and moves the head to the first.
//! Blocks come out in the order they went in, so ascending runs, which kernels read fastest,
//! survive being freed.
//!
//! A walk can race with other threads and read links that are no longer in the list. Comparing the
//! head's block cannot detect that, since the block may have been taken and given back (ABA). So
//! the head carries a tag that every swap increments, and a walk counts only if the tagged head is
//! unchanged after it. The tag wraps after 2^32 swaps, all of which would have to fall inside one
//! walk.

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

/// The number of a block in its pool.
pub type BlockId = u32;

/// The null block, which is never allocated. It pads block tables, and its contents are never used.
pub const RESERVED_BLOCK: BlockId = 0;

/// The most blocks that a pool can have. Every id fits a 32-bit signed integer.
pub const MAX_BLOCKS: usize = i32::MAX as usize - 1;

/// Hands out the ids `1..=capacity`, to any number of threads at once.
#[derive(Debug)]
pub struct Allocator {
    /// The tag in the high 32 bits, the first free block in the low 32.
    head: AtomicU64,
    /// `links[b]` is the free block after `b`, XORed with `b + 1`. So all zeros is the ascending
    /// list, and it ends at `capacity + 1`, the first id that has no link.
    links: Box<[AtomicU32]>,
    /// The number of free blocks. It rises before blocks join the list and falls after they leave,
    /// so it never underflows.
    free: AtomicUsize,
}

impl Allocator {
    /// Makes an allocator whose blocks are all free.
    ///
    /// # Panics
    /// If `capacity` is above [`MAX_BLOCKS`].
    pub fn new(capacity: usize) -> Self {
        assert!(capacity <= MAX_BLOCKS, "{capacity} blocks are too many");
        Self {
            head: AtomicU64::new(1),
            links: (0..=capacity).map(|_| AtomicU32::new(0)).collect(),
            free: AtomicUsize::new(capacity),
        }
    }

    /// The number of blocks, free or not.
    pub fn capacity(&self) -> usize {
        self.links.len() - 1
    }

    /// The number of free blocks. It is exact while no other call is under way.
    pub fn free(&self) -> usize {
        self.free.load(Relaxed)
    }

    /// Appends `count` free blocks to `taken`. If too few are free, takes none and returns false.
    #[must_use]
    pub fn take(&self, count: usize, taken: &mut Vec<BlockId>) -> bool {
        if count == 0 || count > self.capacity() {
            return count == 0;
        }
        let start = taken.len();
        taken.resize(start + count, RESERVED_BLOCK);
        let mut head = self.head.load(Acquire);
        loop {
            let Some(rest) = self.walk(head as BlockId, &mut taken[start..]) else {
                // The walk proves that too few blocks are free only if the head has not changed. A
                // read-modify-write sees the latest head, and its release ordering keeps the walk's
                // loads before it.
                match self.head.compare_exchange(head, head, AcqRel, Acquire) {
                    Ok(_) => break,
                    Err(moved) => head = moved,
                }
                continue;
            };
            match self.replace_head(head, rest) {
                Ok(()) => {
                    self.free.fetch_sub(count, Relaxed);
                    return true;
                }
                Err(moved) => head = moved,
            }
        }
        taken.truncate(start);
        false
    }

    /// Frees blocks that the caller took. They are the next to be taken, in this order.
    ///
    /// # Panics
    /// If a block is above the capacity. Giving a block twice corrupts the list, but not memory.
    pub fn give(&self, blocks: &[BlockId]) {
        let (Some(&first), Some(&last)) = (blocks.first(), blocks.last()) else {
            return;
        };
        let links = &*self.links;
        for (&block, &next) in blocks.iter().zip(&blocks[1..]) {
            links[block as usize].store(next ^ (block + 1), Relaxed);
        }
        self.free.fetch_add(blocks.len(), Relaxed);
        let mut head = self.head.load(Relaxed);
        loop {
            self.link(last, head as BlockId);
            match self.replace_head(head, first) {
                Ok(()) => return,
                Err(moved) => head = moved,
            }
        }
    }

    /// Fills `blocks` from the list at `block` and returns what follows, or `None` if it ends.
    fn walk(&self, mut block: BlockId, blocks: &mut [BlockId]) -> Option<BlockId> {
        let mut entries = blocks.iter_mut();
        while entries.len() > 0 {
            // Inside an ascending run no load waits for the one before it.
            let links = self.links.get(block as usize..).filter(|links| !links.is_empty())?;
            let mut jump = 0;
            for (link, entry) in links.iter().zip(&mut entries) {
                (*entry, block, jump) = (block, block + 1, link.load(Relaxed));
                if jump != 0 {
                    break;
                }
            }
            block ^= jump;
        }
        Some(block)
    }

    fn link(&self, block: BlockId, next: BlockId) {
        self.links[block as usize].store(next ^ (block + 1), Relaxed);
    }

    /// Replaces `head` with `block` under the next tag, or returns the head that it found instead.
    ///
    /// The release publishes a giver's links and orders a taker's walk before the swap. The acquire
    /// makes the last owner's writes to the blocks visible to the new one.
    fn replace_head(&self, head: u64, block: BlockId) -> Result<(), u64> {
        let tagged = ((head >> 32).wrapping_add(1) << 32) | u64::from(block);
        let swapped = self.head.compare_exchange(head, tagged, AcqRel, Acquire);
        swapped.map(drop)
    }
}
