//! A node's tokens, in pieces of at most a page.
//!
//! Tokens take most of the tree's memory. If each run were one allocation of any size, the holes
//! that eviction leaves would double that. Whole pieces all have one size, so any hole fits the
//! next piece, and no split copies more than one piece.

use std::ops::Range;

use super::common_prefix;
use crate::Token;
use crate::config::MAX_TOKENS_PER_BLOCK;

/// Every block size divides this, so no block spans two pieces as long as all splits are on block
/// boundaries.
const PIECE_TOKENS: usize = MAX_TOKENS_PER_BLOCK;

/// The buffers of whole pieces that have just been evicted, for the tokens that take their place.
///
/// The allocator would write to each as it is freed and read it as it is taken. They have long left
/// the processor's caches, so that would be a wait for memory each time.
#[derive(Debug, Default)]
pub(crate) struct SparePieces(Vec<Vec<Token>>);

impl SparePieces {
    const LIMIT: usize = 64;

    fn keep(&mut self, pieces: impl Iterator<Item = Vec<Token>>) {
        let whole = pieces.filter(|piece| piece.capacity() == PIECE_TOKENS);
        self.0.extend(whole.take(Self::LIMIT - self.0.len()));
    }

    fn copy_of(&mut self, tokens: &[Token]) -> Vec<Token> {
        let Some(mut piece) = self.0.pop_if(|_| tokens.len() > PIECE_TOKENS / 2) else {
            return tokens.to_vec();
        };
        piece.clear();
        piece.extend_from_slice(tokens);
        piece
    }
}

/// No piece is empty, and at least half of each is in use.
#[derive(Debug, Default)]
pub(crate) struct Rope {
    pieces: Vec<Vec<Token>>,
    len: usize,
}

impl Rope {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn pieces(&self) -> impl Iterator<Item = &[Token]> {
        self.pieces.iter().map(Vec::as_slice)
    }

    /// The tokens of its first block.
    pub fn key(&self, tokens_per_block: usize) -> &[Token] {
        super::key(&self.pieces[0], tokens_per_block)
    }

    /// Copies a range of tokens. The search for its start begins at the end of the rope.
    pub fn copy(&self, range: Range<usize>) -> Vec<Token> {
        let (index, offset) = self.locate(range.start);
        let mut tokens = Vec::with_capacity(range.len());
        for (at, piece) in self.pieces[index..].iter().enumerate() {
            let rest = &piece[if at == 0 { offset } else { 0 }..];
            tokens.extend_from_slice(&rest[..rest.len().min(range.len() - tokens.len())]);
        }
        tokens
    }

    /// The number of leading tokens in which it agrees with `tokens`.
    pub fn common_prefix(&self, tokens: &[Token]) -> usize {
        let mut common = 0;
        for piece in &self.pieces {
            if !tokens[common..].starts_with(piece) {
                return common + common_prefix(piece, &tokens[common..]);
            }
            common += piece.len();
        }
        common
    }

    pub fn extend(&mut self, mut tokens: &[Token], spare: &mut SparePieces) {
        self.len += tokens.len();
        if let Some(last) = self.pieces.last_mut() {
            let fitting;
            (fitting, tokens) = tokens.split_at(tokens.len().min(PIECE_TOKENS - last.len()));
            if last.spare_capacity_mut().len() < fitting.len() {
                last.reserve_exact(last.len().clamp(fitting.len(), PIECE_TOKENS - last.len()));
            }
            last.extend_from_slice(fitting);
        }
        self.pieces.extend(tokens.chunks(PIECE_TOKENS).map(|tokens| spare.copy_of(tokens)));
    }

    pub fn truncate(&mut self, len: usize, spare: &mut SparePieces) {
        let (index, offset) = self.locate(len);
        spare.keep(self.pieces.drain(index + usize::from(offset > 0)..));
        if let Some(last) = self.pieces.get_mut(index) {
            last.truncate(offset);
            if offset < last.capacity() / 2 {
                *last = last.to_vec();
            }
        }
        self.len = len;
    }

    /// Removes and returns the first `len` tokens. At least one token must remain.
    pub fn split_front(&mut self, len: usize) -> Self {
        let (index, offset) = self.locate(len);
        let mut pieces = Vec::with_capacity(index + usize::from(offset > 0));
        pieces.extend(self.pieces.drain(..index));
        if offset > 0 {
            let (front, back) = self.pieces[0].split_at(offset);
            pieces.push(front.to_vec());
            self.pieces[0] = back.to_vec();
        }
        self.pieces.shrink_to(2 * self.pieces.len());
        self.len -= len;
        Self { pieces, len }
    }

    pub fn join_front(&mut self, mut front: Self) {
        self.pieces().for_each(|piece| front.extend(piece, &mut SparePieces::default()));
        *self = front;
    }

    /// The piece that has a position, and the offset in it. The end lies in the piece after the
    /// last.
    fn locate(&self, position: usize) -> (usize, usize) {
        let (mut index, mut start) = (self.pieces.len(), self.len);
        while start > position {
            index -= 1;
            start -= self.pieces[index].len();
        }
        (index, position - start)
    }
}
