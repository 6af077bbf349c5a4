//! The positions that a task reads: some sink tokens, and some of a window.

use std::iter::from_fn;
use std::mem::replace;
use std::ops::Range;

use super::TILE;
use crate::window::around;

/// A bit for each position of a tile.
pub(super) type Mask = u32;

/// The positions of `range` in the tile at `start`.
#[inline(always)]
pub(super) fn mask(range: Range<usize>, start: usize) -> Mask {
    let below = |position: usize| ((1_u64 << position.saturating_sub(start).min(TILE)) - 1) as Mask;
    below(range.end) & !below(range.start)
}

/// Two ascending ranges. Either may be empty.
#[derive(Clone)]
pub(super) struct Positions([Range<usize>; 2]);

impl Positions {
    /// `range` without `hidden`.
    pub fn new(range: Range<usize>, hidden: &Range<usize>) -> Self {
        Self(around(range, hidden))
    }

    pub fn len(&self) -> usize {
        self.0[0].len() + self.0[1].len()
    }

    /// Cuts each range into parts of up to `tiles` tiles. The two parts at the gap stay together.
    pub fn parts(mut self, tiles: usize) -> impl Iterator<Item = Self> {
        let take = move |range: &mut Range<usize>| {
            let cut = range.end.min((range.start / TILE + tiles) * TILE);
            replace(&mut range.start, cut)..cut
        };
        from_fn(move || {
            let [before, after] = &mut self.0;
            let first = take(before);
            let second = if Range::is_empty(before) { take(after) } else { 0..0 };
            Some(Self([first, second])).filter(|part| part.len() > 0)
        })
    }

    /// The start of the first tile from `from` on that has any of the positions, and their mask.
    #[inline(always)]
    pub fn next_tile(&self, from: usize) -> Option<(usize, Mask)> {
        let [before, after] = self.0.clone();
        let range = self.0.iter().find(|range| range.end > range.start.max(from))?;
        let start = range.start.max(from) / TILE * TILE;
        Some((start, mask(before, start) | mask(after, start)))
    }
}
