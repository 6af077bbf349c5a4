//! Choosing the rows that read a common prefix once for all of them (cascade attention).
//!
//! A kernel takes ranges of neighbouring rows, and a row is in at most one. A range of `n` rows
//! with `b` blocks in common saves `(n - 1) * b` reads of a block. [`order`] brings together the
//! rows of the groups that save most, and [`ranges`] finds the best ranges in any order of rows.

use std::mem::replace;
use std::ops::Range;

use crate::tree::common_prefix;
use crate::{BlockId, RESERVED_BLOCK, Sequence};

/// Rows that share fewer tokens gain less from one pass over them than merging the results costs.
const MIN_SHARED_TOKENS: usize = 64;

/// Prefixes that are nested more deeply are only sorted, which bounds the recursion.
const MAX_LEVELS: usize = 32;

/// The rows of one sequence, and the blocks that they could read together with others.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reader<'a> {
    rows: usize,
    /// It is empty if it is too short, or if the rows have several queries.
    prefix: &'a [BlockId],
    min_blocks: usize,
}

impl<'a> Reader<'a> {
    /// The rows of a sequence that computes so many `queries` in each.
    #[inline(always)]
    pub fn new(
        sequence: &'a Sequence,
        queries: usize,
        group: usize,
        tokens_per_block: usize,
    ) -> Self {
        let min_blocks = (MIN_SHARED_TOKENS >> tokens_per_block.ilog2()).max(1);
        let may_share = queries == 1 && sequence.shared_blocks >= min_blocks;
        let prefix = &sequence.tables[group][..if may_share { sequence.shared_blocks } else { 0 }];
        Self { rows: sequence.width(), prefix, min_blocks }
    }

    /// The blocks in common, or 0 if they are too few or lie behind a window.
    #[inline(always)]
    fn common(&self, other: &Self) -> usize {
        if self.prefix.first() != other.prefix.first() {
            return 0;
        }
        let common = common_prefix(self.prefix, other.prefix);
        let is_read = common >= self.min_blocks && self.prefix[common - 1] != RESERVED_BLOCK;
        if is_read { common } else { 0 }
    }

    /// The blocks that its own rows have in common.
    fn own(&self) -> usize {
        let is_read = self.prefix.last().is_some_and(|&block| block != RESERVED_BLOCK);
        if is_read { self.prefix.len() } else { 0 }
    }
}

/// The ranges that save most. Each is a first row, a number of rows, and a number of blocks.
pub(crate) fn ranges<'a>(readers: impl Iterator<Item = Reader<'a>> + Clone) -> Vec<[usize; 3]> {
    // Most steps that share nothing show it by their rows' first blocks alone.
    let mut before = None;
    let may_share = |reader: Reader<'_>| {
        let first = reader.prefix.first().copied();
        (replace(&mut before, first) == first || reader.rows > 1) && first.is_some()
    };
    if !readers.clone().any(may_share) {
        return Vec::new();
    }
    // No range crosses two neighbours that have nothing in common, so each run between such pairs
    // is cut alone.
    let (mut ranges, mut run, mut row) = (Vec::new(), Vec::new(), 0);
    let mut previous: Option<Reader<'_>> = None;
    for reader in readers {
        let common = previous.map_or(0, |previous| previous.common(&reader));
        if common == 0 && !run.is_empty() {
            cut(&run, &mut ranges);
            run.clear();
        }
        if common > 0 && run.is_empty() {
            run.push(Link { rows: row - 1..row, own: 0, common: 0 });
        }
        if common > 0 || reader.rows > 1 {
            run.push(Link { rows: row..row + reader.rows, own: reader.own(), common });
        }
        (previous, row) = (Some(reader), row + reader.rows);
    }
    cut(&run, &mut ranges);
    ranges
}

/// A reader in a run, with the blocks that it has in common with the one before it.
struct Link {
    rows: Range<usize>,
    own: usize,
    common: usize,
}

/// The best way to cut a run's first links: the reads saved, and its last range.
#[derive(Clone, Copy, Default)]
struct Cut {
    saved: usize,
    first: usize,
    blocks: usize,
}

/// Appends the best ranges of one run.
fn cut(run: &[Link], ranges: &mut Vec<[usize; 3]>) {
    if run.is_empty() {
        return;
    }
    let mut cuts = Vec::with_capacity(run.len() + 1);
    cuts.push(Cut::default());
    for (last, link) in run.iter().enumerate() {
        let rows = |first: usize| link.rows.end - run[first].rows.start;
        let from = |first: usize, blocks: usize| Cut {
            saved: cuts[first].saved + (rows(first) - 1) * blocks,
            first,
            blocks,
        };
        // Extending the last range is usually best, and trying it first ends the search at once.
        let before = cuts[last];
        let is_single = before.first + 1 == last;
        let mut best = from(
            before.first,
            if is_single { link.common } else { link.common.min(before.blocks) },
        );
        let mut blocks = link.own;
        for first in (0..=last).rev() {
            let candidate = from(first, blocks);
            if candidate.saved > best.saved {
                best = candidate;
            }
            blocks = if first == last { link.common } else { blocks.min(run[first].common) };
            // No range that begins earlier can save more than this.
            if cuts[first].saved + rows(first) * blocks <= best.saved {
                break;
            }
        }
        cuts.push(best);
    }
    let (start, mut end) = (ranges.len(), run.len());
    while end > 0 {
        let Cut { first, blocks, .. } = cuts[end];
        let rows = run[first].rows.start..run[end - 1].rows.end;
        if rows.len() > 1 && blocks > 0 {
            ranges.push([rows.start, rows.len(), blocks]);
        }
        end = first;
    }
    ranges[start..].reverse();
}

/// The readers' indices in an order that has the best groups as ranges, or `None` if this one has.
///
/// Each group moves to the place of its first member, and other readers keep their order.
pub(crate) fn order(readers: &[Reader<'_>]) -> Option<Vec<usize>> {
    let mut sorted = Vec::from_iter((0..readers.len()).filter(|&at| readers[at].own() > 0));
    sorted.sort_by_key(|&at| (readers[at].prefix[0], readers[at].prefix));
    let common =
        Vec::from_iter(sorted.windows(2).map(|pair| readers[pair[0]].common(&readers[pair[1]])));
    if common.iter().all(|&blocks| blocks == 0) {
        return None;
    }
    let trie = Trie { readers, sorted: &sorted, common: &common };
    let root = trie.node(0..sorted.len(), &mut vec![0]);
    let saved_now = ranges(readers.iter().copied()).into_iter();
    if saved_now.map(|[_, rows, blocks]| (rows - 1) * blocks).sum::<usize>() >= root.saved(0) {
        return None;
    }
    let mut places = Vec::from_iter((0..readers.len()).map(|at| (at, 0)));
    for group in root.groups() {
        let first = group.iter().map(|&rank| sorted[rank]).min().unwrap_or_default();
        group.into_iter().for_each(|rank| places[sorted[rank]] = (first, rank));
    }
    let mut order = Vec::from_iter(0..readers.len());
    order.sort_unstable_by_key(|&at| places[at]);
    Some(order)
}

/// Readers in the order of their blocks, where those below any node of their trie are neighbours.
struct Trie<'a> {
    readers: &'a [Reader<'a>],
    sorted: &'a [usize],
    /// The blocks that each sorted reader has in common with the next.
    common: &'a [usize],
}

/// A prefix, with the reads that are saved below it. A reader joins the group of the deepest node
/// above it that has one. A node's *level* is its number of ancestors, counting the empty prefix.
struct Node {
    /// The rank of its first reader.
    first: usize,
    children: Vec<Node>,
    /// The reads saved if it has a group.
    with_group: usize,
    /// The reads saved if it has none, by the level of the nearest ancestor that has one.
    without_group: Vec<usize>,
}

impl Trie<'_> {
    /// The node of these sorted readers. `ancestors` has the blocks of each level above it.
    fn node(&self, ranks: Range<usize>, ancestors: &mut Vec<usize>) -> Node {
        let first = ranks.start;
        let Some(&blocks) = self.common[first..ranks.end - 1].iter().min() else {
            let reader = self.readers[self.sorted[first]];
            let without_group = ancestors.iter().map(|blocks| reader.rows * blocks).collect();
            let with_group = (reader.rows - 1) * reader.own();
            return Node { first, children: Vec::new(), with_group, without_group };
        };
        ancestors.push(blocks);
        let (mut children, mut start) = (Vec::new(), first);
        for end in first + 1..=ranks.end {
            if end == ranks.end || self.common[end - 1] == blocks || ancestors.len() > MAX_LEVELS {
                children.push(self.node(start..end, ancestors));
                start = end;
            }
        }
        ancestors.pop();
        let below = |level| children.iter().map(|child| child.saved(level)).sum::<usize>();
        let with_group = below(ancestors.len()) - blocks;
        let without_group = (0..ancestors.len()).map(below).collect();
        Node { first, children, with_group, without_group }
    }
}

impl Node {
    fn saved(&self, nearest: usize) -> usize {
        self.with_group.max(self.without_group[nearest])
    }

    /// The ranks of the readers of each group that saves reads.
    fn groups(&self) -> Vec<Vec<usize>> {
        // The first group has the empty prefix, and takes the readers that join no other.
        let mut groups = vec![Vec::new()];
        let mut pending = vec![(self, 0, 0)];
        while let Some((node, mut nearest, mut group)) = pending.pop() {
            if node.with_group > node.without_group[nearest] {
                (nearest, group) = (node.without_group.len(), groups.len());
                groups.push(Vec::new());
            }
            groups[group].extend(node.children.is_empty().then_some(node.first));
            pending.extend(node.children.iter().map(|child| (child, nearest, group)));
        }
        groups.split_off(1)
    }
}
