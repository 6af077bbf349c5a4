//! How a sequence hands computed blocks over to the tree.
//!
//! Each function takes the sequence's tokens up to where it publishes, and its block table for each
//! group. If the tree has a block already, the tree's copy stays and the sequence's is freed.

use std::collections::BTreeMap;

use super::node::{Parent, Residence};
use super::run::Run;
use super::{Node, NodeId, Tree, key};
use crate::{BlockId, Tier, Token};

impl Tree {
    /// Takes over the whole blocks after `anchor`, and moves the caller's pin to their end.
    pub fn publish(
        &mut self,
        mut anchor: NodeId,
        tokens: &[Token],
        tables: &mut [Vec<BlockId>],
    ) -> NodeId {
        let tokens_per_block = self.tokens_per_block;
        let start = self[anchor].end();
        let found = self.lookup(anchor, tokens);
        let known = found.end - found.end % tokens_per_block;
        if known > start {
            let end = self.cut(found.node, known).anchor;
            for (group, table) in tables.iter_mut().enumerate() {
                self.allocator.give(&table[start / tokens_per_block..known / tokens_per_block]);
                self.read_blocks(end, start, group, table);
            }
            self.pin(end);
            self.unpin(std::mem::replace(&mut anchor, end));
        }
        if known == tokens.len() {
            return anchor;
        }

        // A run that only its writer has ever held grows in place: a long answer is one node.
        let node = &mut self.nodes[anchor];
        if node.pins == 1 && node.released == 0 && node.children.is_empty() && known > 0 {
            node.tokens.extend(&tokens[known..]);
            let blocks = known / tokens_per_block..tokens.len() / tokens_per_block;
            for (group, table) in node.groups.iter_mut().zip(tables) {
                group.blocks.extend(&table[blocks.clone()]);
            }
            return anchor;
        }
        let public = node.public;
        let end = self.attach(anchor, tokens, tables, public);
        self.unpin(anchor);
        end
    }

    /// Takes over the partial block after `anchor`. Returns a node that has its tokens, pinned.
    pub fn publish_partial(
        &mut self,
        anchor: NodeId,
        tokens: &[Token],
        tables: &[Vec<BlockId>],
    ) -> NodeId {
        let found = self.lookup(anchor, tokens);
        if found.end < tokens.len() {
            return self.attach(anchor, tokens, tables, self[anchor].public);
        }
        for table in tables {
            self.allocator.give(&[table[tokens.len() / self.tokens_per_block]]);
        }
        let block = self.cut(found.node, found.end).borrowed;
        let block = block.expect("the tokens end inside a block");
        self.pin(block);
        block
    }

    /// Takes over the blocks after `parent`, which is pinned, as a new node, which it pins.
    pub fn attach(
        &mut self,
        parent: NodeId,
        tokens: &[Token],
        tables: &[Vec<BlockId>],
        public: bool,
    ) -> NodeId {
        let start = self[parent].end();
        let blocks = start / self.tokens_per_block..tokens.len().div_ceil(self.tokens_per_block);
        let residence = |table: &Vec<BlockId>| Residence {
            tier: Tier::Device,
            blocks: Run::new(&table[blocks.clone()]),
        };
        let id = self.nodes.insert(Node {
            parent: Parent::Node(parent),
            children: BTreeMap::new(),
            start,
            tokens: Run::new(&tokens[start..]),
            groups: tables.iter().map(residence).collect(),
            pins: 1,
            public,
            released: 0,
        });
        let parent = &mut self.nodes[parent];
        parent.pins += 1;
        if public {
            parent.children.insert(key(&tokens[start..], self.tokens_per_block).into(), id);
        }
        id
    }

    /// Hides a pinned leaf from lookups, so that one of its holders may write to it.
    pub fn withdraw(&mut self, id: NodeId) {
        if self[id].public {
            self.unlink(id);
        }
    }

    /// Gives up the blocks of a withdrawn node, which one of its holders now has in its table.
    pub fn disown(&mut self, id: NodeId) {
        self.nodes[id].groups = Box::default();
    }
}
