//! Cuts a step into tasks for the threads.
//!
//! A segment's tokens are first cut into runs whose queries stay in the cache, and which leave out
//! what lies behind their own window. A run that would take too large a share of the call is then
//! cut along its positions, which keeps whole blocks together, and if that is not enough, along its
//! heads. A deterministic pool allows only the latter. The most expensive tasks go first.

use std::cmp::Reverse;
use std::ops::Range;

use super::positions::Positions;
use super::{Inputs, TILE};
use crate::step::{Segment, Step};

/// A task has enough columns to pay for packing K and V, and few enough to stay in the cache.
const MAX_COLUMNS: usize = 192;
/// With this many tasks for each thread, the threads finish at about the same time.
const TASKS_PER_THREAD: usize = 4;
/// A call of fewer multiply-adds than this is over before other threads could help.
const MIN_PARALLEL_COST: usize = 300_000;
/// Fewer positions do not pay for merging their part.
const MIN_PART_POSITIONS: usize = 128;

/// Consecutive tokens of a segment, and the positions that at least one of them sees.
#[derive(Clone)]
pub(super) struct Queries {
    pub tokens: Range<usize>,
    pub positions: Positions,
    /// A history that has the slots of these positions.
    pub history: usize,
}

impl Queries {
    fn new(step: &Step, segment: &Segment, tokens: Range<usize>) -> Self {
        let first = step.window_starts[tokens.clone()].iter().fold(usize::MAX, |a, &b| a.min(b));
        let last = step.positions[tokens.clone()].iter().fold(0, |a, &b| a.max(b));
        let range = segment.positions.start..segment.positions.end.min(last + 1);
        let positions = Positions::new(range, &(step.pool.window.sink_tokens..first));
        Self { tokens, positions, history: segment.history }
    }
}

pub(super) struct Task {
    pub queries: Queries,
    pub kv_heads: Range<usize>,
    /// Which part of its tokens' results this is.
    pub part: usize,
}

/// Tasks that cover each part of each query head of each token exactly once.
pub(super) struct Schedule {
    /// A task of the second phase resumes one of the first.
    pub phases: [Vec<Task>; 2],
    /// For each token, into how many parts its positions are cut.
    pub parts: Vec<usize>,
    pub threads: usize,
}

impl Schedule {
    pub fn new(inputs: &Inputs, threads: usize) -> Self {
        let Inputs { step, layer, group, .. } = *inputs;
        let (format, is_deterministic) = (layer.format, step.pool.is_deterministic);
        // Fetching a position costs about as much as four columns.
        let cost = |tokens: usize, positions: usize| {
            (tokens * group + 4) * positions * (format.key_dim + format.value_dim)
        };
        let head_cost = |queries: &Queries| cost(queries.tokens.len(), queries.positions.len());
        let segment_cost = |segment: &Segment| {
            let last = Queries::new(step, segment, segment.tokens.end - 1..segment.tokens.end);
            cost(segment.tokens.len(), last.positions.len())
        };
        let total = step.segments.iter().map(segment_cost).sum::<usize>() * format.heads;
        let threads = if total < MIN_PARALLEL_COST { 1 } else { threads };
        let share = if threads > 1 {
            total.div_ceil(threads.saturating_mul(TASKS_PER_THREAD))
        } else {
            total
        };

        let mut phases = [Vec::with_capacity(step.segments.len()), Vec::new()];
        let mut parts = vec![0; step.positions.len()];
        // Shared segments come first, so that the tokens of a run always have equally many parts
        // so far.
        for segment in step.segments.iter().rev() {
            for tokens in split(segment.tokens.clone(), (MAX_COLUMNS / group).max(1)) {
                let run = Queries::new(step, segment, tokens);
                let max_heads = (MAX_COLUMNS / (run.tokens.len() * group)).clamp(1, format.heads);
                let cuts = (head_cost(&run) * max_heads).div_ceil(share).max(1);
                let length = if is_deterministic {
                    segment.positions.end
                } else {
                    run.positions.len().div_ceil(cuts).max(MIN_PART_POSITIONS)
                };
                let mut part = parts[run.tokens.start];
                for positions in run.positions.clone().parts(length.div_ceil(TILE)) {
                    let queries = Queries { positions, ..run.clone() };
                    // Rounding up avoids splitting a part that is only just over its share.
                    let heads = share.div_ceil(head_cost(&queries)).min(max_heads);
                    let tasks = &mut phases[if is_deterministic { part } else { 0 }];
                    for kv_heads in split(0..format.heads, heads) {
                        tasks.push(Task { queries: queries.clone(), kv_heads, part });
                    }
                    part += 1;
                }
                parts[run.tokens].fill(part);
            }
        }
        for tasks in &mut phases {
            // Tasks of equal cost keep the order of the rows, since neighbours often share blocks.
            tasks.reverse();
            tasks.sort_by_key(|task| Reverse(head_cost(&task.queries) * task.kv_heads.len()));
        }
        Self { phases, parts, threads }
    }
}

/// `range` in ranges of `length`, of which the last may be shorter.
fn split(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(length).map(move |start| start..end.min(start + length))
}
