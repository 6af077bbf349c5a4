//! What is cached, known from events alone.

use std::collections::BTreeMap;

use kvgrove_core::{Digest, Event, Numbered, Priority, Token};

#[derive(Debug, PartialEq)]
struct Block {
    parent: Option<Digest>,
    tokens: Vec<Token>,
    priority: Priority,
}

#[derive(Debug, Default, PartialEq)]
pub struct Mirror(BTreeMap<Digest, Block>);

impl Mirror {
    pub fn apply(&mut self, Numbered { event, .. }: Numbered, tokens_per_block: usize) {
        match &*event {
            Event::Stored { digests, parent, tokens, priority, .. } => {
                assert!(parent.is_none_or(|parent| self.0.contains_key(&parent)));
                assert_eq!(digests.len(), tokens.len().div_ceil(tokens_per_block));
                let mut parent = *parent;
                for (&digest, tokens) in digests.iter().zip(tokens.chunks(tokens_per_block)) {
                    let block = Block { parent, tokens: tokens.to_vec(), priority: *priority };
                    assert_eq!(self.0.insert(digest, block), None, "a block is stored once");
                    parent = Some(digest);
                }
            }
            Event::Updated { digests, priority, .. } => {
                digests.iter().for_each(|it| self.0.get_mut(it).unwrap().priority = *priority);
            }
            Event::Removed { digests, .. } => {
                digests.iter().for_each(|digest| drop(self.0.remove(digest).unwrap()));
                let mut parents = self.0.values().filter_map(|block| block.parent);
                assert!(!parents.any(|it| digests.contains(&it)), "continuations go first");
            }
            Event::Cleared => self.0.clear(),
            _ => panic!("the queue is ample, but gave {event:?}"),
        }
    }
}
