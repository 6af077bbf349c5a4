//! Eviction by learnt hit density, after LHD (Beckmann, Chen and Cidon, NSDI 2018).
//!
//! A block's *age* is the number of blocks allocated since its release, divided by the pool's size.
//! Each release puts its blocks into classes, and for each class the policy counts at which ages
//! its blocks are requested again, whether or not they are still cached. Those counts give a *rank*
//! for each class and age: the most hits that such a block can be expected to give for each unit of
//! age that it is kept. The lowest rank is evicted. Without evidence, rank falls with age, which is
//! LRU.
//!
//! The counts decay slowly, so that ranks are steady. But a class that was useless for a long time
//! would then be evicted at once for thousands of requests after it has become useful. So each
//! class also has counts that decay quickly, and restarts from those when they show more early hits
//! than chance explains.
//!
//! | Classes | Blocks | Told apart by |
//! |---|---|---|
//! | 1 | partial | |
//! | 3 | *shared*: last used by another conversation | how often they have been used |
//! | 20 | *own*: all others | the gap between turns, and how many tokens the request added |

use super::guard::LruGuard;
use super::{ConversationId, PromptEnd, PromptHistory, Span, Stamp};

const BINS: usize = 12;
const RELEASES_PER_REFRESH: u64 = 64;
/// The share of the counts that a refresh keeps, so that they follow a changing workload.
const DECAY: f64 = 0.98;
/// The share of the recent counts that a refresh keeps. They span about 200 releases.
const RECENT_DECAY: f64 = 0.7;
/// The bins of early hits. Later ones lag too far behind their releases to be compared with them.
const EARLY_BINS: usize = 4;
/// The standard deviations by which early hits must exceed what was expected, to show a shift.
const SHIFT_DEVIATIONS: f64 = 3.0;
/// The hits that each class is granted before any is seen, spread over all ages.
const PRIOR_HITS: f64 = 0.5;

/// A request continues an earlier one if it knows this much of that one's prompt.
const CONTINUED_SHARE: f64 = 0.9;
/// Added to each gap between turns, so that their geometric mean cannot stick at zero.
const MIN_GAP: f64 = 1.0 / 64.0;

// These thresholds separate the classes.
const USES: [u32; 2] = [2, 8];
const TURN_GAPS: [f32; 3] = [1.0, 2.0, 4.0];
const NEW_TOKENS: [usize; 3] = [1024, 4096, 16384];

const SIZES: usize = NEW_TOKENS.len() + 1;
const FIRST_SHARED: usize = (TURN_GAPS.len() + 2) * SIZES;
const PARTIAL: usize = FIRST_SHARED + USES.len() + 1;

/// The features of a prompt that the policy records at its opening and uses at its release.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AccessFeatures {
    /// The release of the earlier request whose conversation this one continues.
    continued: Option<u64>,
    turn_gap: Option<f32>,
    own_class: usize,
    pub prompt: PromptEnd,
    pub conversation: Option<ConversationId>,
    pub is_prefetch: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    /// The hits, by the age bin in which they came.
    hits: [f64; BINS],
    released: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Class {
    lasting: Counts,
    recent: Counts,
    ranks: [f64; BINS],
}

#[derive(Debug)]
pub(super) struct Adaptive {
    classes: [Class; PARTIAL + 1],
    /// The age at which each bin begins, and the last one ends. Each is half an octave wide.
    edges: [f64; BINS + 1],
    pool_blocks: f64,
    tokens_per_block: usize,
    pub guard: LruGuard,
}

impl Adaptive {
    pub fn new(pool_blocks: usize, tokens_per_block: usize) -> Self {
        let edges = std::array::from_fn(|bin| ((bin as f64 / 2.0).exp2() - 1.0) / 4.0);
        let mut class = Class::default();
        class.refresh(&edges);
        let guard = LruGuard::new(pool_blocks);
        Self {
            classes: [class; _],
            edges,
            pool_blocks: pool_blocks as f64,
            tokens_per_block,
            guard,
        }
    }

    /// The rank of a block that was released `elapsed` allocations ago. Equal ranks give LRU.
    pub fn rank(&self, class: u8, elapsed: u64) -> f64 {
        if self.guard.is_behind() {
            return 0.0;
        }
        self.bin(elapsed).map_or(0.0, |bin| self.classes[usize::from(class)].ranks[bin])
    }

    /// Counts a hit on each known block, and works out which conversation the prompt continues.
    pub fn record_access(
        &mut self,
        prompt_tokens: usize,
        known: &PromptHistory,
        clock: u64,
    ) -> AccessFeatures {
        self.guard.record_access(prompt_tokens.div_ceil(self.tokens_per_block), known);
        let known = &known.spans;
        for (stamp, blocks) in known.iter().filter_map(|span| Some((span.stamp?, span.blocks))) {
            if let Some(bin) = self.bin(clock - stamp.clock) {
                for counts in self.classes[usize::from(stamp.class)].counts() {
                    counts.hits[bin] += f64::from(stamp.weight) * blocks as f64;
                }
            }
        }
        let whole = || known.iter().filter(|span| !span.is_partial);
        let whole_blocks: usize = whole().map(|span| span.blocks).sum();
        let continued = (whole().next_back().and_then(|deepest| deepest.stamp)).filter(|stamp| {
            let prompt_blocks = stamp.prompt.tokens as usize / self.tokens_per_block;
            whole_blocks as f64 >= CONTINUED_SHARE * prompt_blocks as f64
        });
        let turn_gap = continued.map(|stamp| {
            let gap = ((clock - stamp.clock) as f64 / self.pool_blocks + MIN_GAP) as f32;
            stamp.turn_gap.map_or(gap, |turn_gap| (turn_gap * gap).sqrt())
        });

        let known_blocks: usize = known.iter().map(|span| span.blocks).sum();
        let new_blocks = prompt_tokens.div_ceil(self.tokens_per_block) - known_blocks;
        let size = level(&NEW_TOKENS, new_blocks * self.tokens_per_block);
        AccessFeatures {
            continued: continued.map(|stamp| stamp.release),
            turn_gap,
            own_class: turn_gap.map_or(0, |turn_gap| 1 + level(&TURN_GAPS, turn_gap)) * SIZES
                + size,
            ..AccessFeatures::default()
        }
    }

    /// Completes the stamp for the release of a path of `blocks` blocks.
    pub fn release(&mut self, access: &AccessFeatures, blocks: usize, stamp: Stamp) -> Stamp {
        self.guard.release();
        if stamp.release.is_multiple_of(RELEASES_PER_REFRESH) {
            self.classes.iter_mut().for_each(|class| class.refresh(&self.edges));
        }
        Stamp { turn_gap: access.turn_gap, weight: 1.0 / blocks as f32, ..stamp }
    }

    /// Puts a node into its class.
    pub fn restamp(&mut self, access: &AccessFeatures, release: Stamp, node: Span) -> Stamp {
        self.guard.restamp(release.release, node);
        let uses = node.stamp.map_or(0, |stamp| stamp.uses);
        let class = match node.stamp {
            _ if node.is_partial => PARTIAL,
            Some(last) if Some(last.release) != access.continued => {
                FIRST_SHARED + level(&USES, uses)
            }
            _ => access.own_class,
        };
        for counts in self.classes[class].counts() {
            counts.released += f64::from(release.weight) * node.blocks as f64;
        }
        Stamp { class: class as u8, uses: uses.saturating_add(1), ..release }
    }

    /// The bin of an age, or `None` past the last bin, where no more hits are expected.
    fn bin(&self, elapsed: u64) -> Option<usize> {
        Some(level(&self.edges[1..], elapsed as f64 / self.pool_blocks)).filter(|&bin| bin < BINS)
    }
}

impl Counts {
    fn early_hits(&self) -> f64 {
        self.hits[..EARLY_BINS].iter().sum()
    }

    fn decay(&mut self, decay: f64) {
        self.hits.iter_mut().for_each(|hits| *hits *= decay);
        self.released *= decay;
    }
}

impl Class {
    fn counts(&mut self) -> [&mut Counts; 2] {
        [&mut self.lasting, &mut self.recent]
    }

    fn has_shifted(&self) -> bool {
        let recent_share = self.recent.released / self.lasting.released.max(f64::MIN_POSITIVE);
        let expected = self.lasting.early_hits() * recent_share;
        // The root of a Poisson count has a standard deviation of a half, whatever its mean.
        self.recent.early_hits().sqrt() - expected.sqrt() > SHIFT_DEVIATIONS / 2.0
    }

    fn refresh(&mut self, edges: &[f64; BINS + 1]) {
        if self.has_shifted() {
            self.lasting = self.recent;
        }
        let Counts { hits, released } = self.lasting;
        let smooth: [f64; BINS] = std::array::from_fn(|bin| {
            (hits[bin.saturating_sub(1)] + 2.0 * hits[bin] + hits[(bin + 1).min(BINS - 1)]) / 4.0
        });
        // Keeping the class through a bin gains that bin's hits, and costs the room of all blocks
        // that have not been hit yet.
        let mut waiting = released.max(smooth.iter().sum()) + 1.0;
        let bins: [(f64, f64); BINS] = std::array::from_fn(|bin| {
            let gain = smooth[bin] + PRIOR_HITS / BINS as f64;
            let cost = (waiting - gain / 2.0) * (edges[bin + 1] - edges[bin]);
            waiting -= gain;
            (gain, cost)
        });
        // A block's rank is the best ratio of gain to cost for keeping it until any later age.
        for (bin, rank) in self.ranks.iter_mut().enumerate() {
            let (mut gains, mut costs) = (0.0, 0.0);
            *rank = bins[bin..].iter().fold(0.0, |best, (gain, cost)| {
                (gains, costs) = (gains + gain, costs + cost);
                f64::max(best, gains / costs)
            });
        }
        self.lasting.decay(DECAY);
        self.recent.decay(RECENT_DECAY);
    }
}

/// The number of thresholds that `value` has reached.
fn level<T: PartialOrd>(thresholds: &[T], value: T) -> usize {
    thresholds.iter().filter(|&threshold| *threshold <= value).count()
}
