//! The blocks of the device: which are free, and the priority of each.

use crate::{Allocator, BlockId, DEFAULT_PRIORITY, Priority};

#[derive(Debug)]
pub(crate) struct Pool {
    pub allocator: Allocator,
    /// By block id. It stays empty, and costs nothing, until some block has another priority.
    priorities: Vec<Priority>,
}

impl Pool {
    pub fn new(blocks: usize) -> Self {
        Self { allocator: Allocator::new(blocks), priorities: Vec::new() }
    }

    pub fn give(&mut self, blocks: &[BlockId]) {
        self.label(blocks, DEFAULT_PRIORITY);
        self.allocator.give(blocks);
    }

    pub fn priority(&self, block: BlockId) -> Priority {
        self.priorities.get(block as usize).copied().unwrap_or(DEFAULT_PRIORITY)
    }

    pub fn label(&mut self, blocks: &[BlockId], priority: Priority) {
        if self.priorities.is_empty() {
            if priority == DEFAULT_PRIORITY {
                return;
            }
            self.priorities = vec![DEFAULT_PRIORITY; self.allocator.capacity() + 1];
        }
        blocks.iter().for_each(|&block| self.priorities[block as usize] = priority);
    }
}
