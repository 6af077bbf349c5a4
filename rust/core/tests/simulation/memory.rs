//! A stand-in for the pool's bytes, in which one wrong or stale slot shows.
//!
//! The "K and V" of a token is a hash of all that a model's would depend on: the scope, the weights
//! and every token up to it.

use std::hash::{DefaultHasher, Hash, Hasher};

use kvgrove_core::{BlockId, Plan, Slot, Token};

pub type Value = u64;

/// The value of a token that follows one of the value `before`.
pub fn value(before: Value, token: Token, weights: u32) -> Value {
    let mut hasher = DefaultHasher::new();
    (before, token, weights).hash(&mut hasher);
    hasher.finish()
}

pub struct Memory {
    slots: Vec<Value>,
    tokens_per_block: usize,
}

impl Memory {
    pub fn new(blocks: usize, tokens_per_block: usize) -> Self {
        Self { slots: vec![0; (blocks + 1) * tokens_per_block], tokens_per_block }
    }

    pub fn copy_blocks(&mut self, copies: &[[BlockId; 2]]) {
        let slots = |block: BlockId| block as usize * self.tokens_per_block;
        let pairs = copies.iter().flat_map(|&[from, to]| {
            (0..self.tokens_per_block).map(move |at| [from, to].map(|it| (slots(it) + at) as Slot))
        });
        self.copy_slots(&pairs.collect::<Vec<_>>());
    }

    pub fn copy_slots(&mut self, copies: &[[Slot; 2]]) {
        for (index, &[from, to]) in copies.iter().enumerate() {
            let clash = |(other, pair): (usize, &[Slot; 2])| other != index && pair.contains(&to);
            assert!(from != to && !copies.iter().enumerate().any(clash), "copies are independent");
            self.slots[to as usize] = self.slots[from as usize];
        }
    }

    pub fn write(&mut self, slot: i64, value: Value, group: usize) {
        assert!(slot as usize >= self.tokens_per_block, "the reserved block is never written");
        self.slots[slot as usize] = value ^ group as Value;
    }

    /// Each row's history, as a kernel would read it.
    pub fn read(&self, plan: Plan<'_>, group: usize) -> Vec<Vec<Value>> {
        let (table, indirection) = (plan.block_table(group), plan.indirection());
        let mut shared = vec![(0, 0); plan.seq_lens().len()];
        for [first, rows, tokens] in
            plan.shared_prefixes(group).iter().map(|it| it.map(|it| it as usize))
        {
            shared[first..][..rows].fill((first, tokens));
        }
        let read = |row: usize, at: usize| {
            let source = match &indirection {
                _ if at < shared[row].1 => shared[row].0,
                Some(beams) if at >= beams.starts[row] as usize => {
                    let column = at - beams.starts[row] as usize;
                    beams.table.entries[row * beams.table.columns + column] as usize
                }
                _ => row,
            };
            let block = table.entries[source * table.columns + at / self.tokens_per_block] as usize;
            self.slots[block * self.tokens_per_block + at % self.tokens_per_block] ^ group as Value
        };
        (plan.seq_lens().into_iter().enumerate())
            .map(|(row, len)| (0..len as usize).map(|at| read(row, at)).collect())
            .collect()
    }
}
