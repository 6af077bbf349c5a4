//! The configuration of a cache.

use crate::{Error, Eviction, LayerKind, MAX_BLOCKS, Priority, Result, Window};

pub(crate) const MAX_TOKENS_PER_BLOCK: usize = 1024;

/// The size and the rules of a [`Cache`](crate::Cache).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The number of blocks in the pool that all groups share, without the reserved block.
    pub blocks: usize,
    /// A power of two, up to 1,024.
    pub tokens_per_block: usize,
    /// The layer groups, with the full-attention groups first. A token takes one slot in each.
    pub groups: Vec<LayerKind>,
    /// Whether computed blocks are published for other sequences.
    pub reuse: bool,
    /// Whether a match may end inside a block.
    pub partial_reuse: bool,
    /// The eviction order among blocks of equal priority.
    pub eviction: Eviction,
    /// Blocks of the same size in the host's pool. There may be none.
    pub host_blocks: usize,
    /// The number of slots that each hold the state of all recurrent layers. It is 0 without such
    /// layers, and otherwise at least 2.
    pub state_slots: usize,
    /// The number of state slots on the host.
    pub host_state_slots: usize,
    /// An evicted block moves to the host if it has at least this priority.
    pub offload_min_priority: Priority,
    /// The lowest priority that any store takes, or `None` without stores.
    pub store_min_priority: Option<Priority>,
}

impl Config {
    /// One group of full-attention layers, with reuse to the token.
    pub fn new(blocks: usize, tokens_per_block: usize) -> Self {
        Self {
            blocks,
            tokens_per_block,
            groups: vec![LayerKind::Full],
            reuse: true,
            partial_reuse: true,
            eviction: Eviction::default(),
            host_blocks: 0,
            state_slots: 0,
            host_state_slots: 0,
            offload_min_priority: 30,
            store_min_priority: None,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let (blocks, tokens) = (self.blocks, self.tokens_per_block);
        let fault = if !(1..=MAX_BLOCKS).contains(&blocks) {
            format!("a pool holds 1 to {MAX_BLOCKS} blocks, not {blocks}")
        } else if self.host_blocks > MAX_BLOCKS {
            format!("the host holds up to {MAX_BLOCKS} blocks, not {}", self.host_blocks)
        } else if !tokens.is_power_of_two() || tokens > MAX_TOKENS_PER_BLOCK {
            format!(
                "a block holds a power of two up to {MAX_TOKENS_PER_BLOCK} tokens, not {tokens}"
            )
        } else if self.groups.is_empty() {
            "a cache needs at least one layer group".to_owned()
        } else if !self.groups.is_sorted_by_key(|&kind| kind != LayerKind::Full) {
            "the full groups must come first".to_owned()
        } else if self
            .groups
            .iter()
            .any(|kind| matches!(kind, LayerKind::Window(Window { size: 0, .. })))
        {
            "a window holds at least 1 position, not 0".to_owned()
        } else if self.groups.iter().any(|kind| {
            matches!(kind, LayerKind::Window(Window { sink_tokens: 1.., is_chunked: true, .. }))
        }) {
            "chunked attention has no sink tokens".to_owned()
        } else if self.state_slots == 1 || self.state_slots.max(self.host_state_slots) > MAX_BLOCKS
        {
            format!("a cache has 2 to {MAX_BLOCKS} state slots or none, not {}", self.state_slots)
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }
}
