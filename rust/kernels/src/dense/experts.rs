//! A mixture of experts: a router gives each token a few of many gated MLPs, and their weights.
//!
//! Tokens are grouped by expert, so that each expert's weights are read once for all its tokens.
//! A token's results are summed in the order of the experts, whichever thread made them.

use std::f32::consts::LOG2_E;
use std::sync::Arc;

use super::lora::{Adapters, Factors};
use super::matrix::Matrix;
use super::mlp::GatedMlp;
use super::rows::{add_scaled, vector};
use super::{MAX_BLOCK_ROWS, for_each_block};
use crate::error::{Result, require};
use crate::simd::{Simd, math};
use crate::threads;

/// Takes the `top_k` experts by score plus bias, and weighs them by score.
#[derive(Clone)]
pub struct Router {
    /// It gives a logit for each expert.
    pub matrix: Arc<Matrix>,
    /// Whether the scores are the logits' softmax, and not their sigmoids.
    pub is_softmax: bool,
    /// One number for each expert.
    pub bias: Option<Vec<f32>>,
    /// The number of experts of a token.
    pub top_k: usize,
    /// If set, the weights are divided by their sum plus this.
    pub epsilon: Option<f32>,
    /// The factor on the weights.
    pub scale: f32,
}

/// The weights of a mixture of experts.
#[derive(Clone)]
pub struct Experts {
    /// It chooses among `routed`.
    pub router: Router,
    /// The experts, all of one shape.
    pub routed: Vec<GatedMlp>,
    /// An expert that all tokens take.
    pub shared: Option<GatedMlp>,
    /// Its one output, after a sigmoid, weighs the shared expert.
    pub shared_gate: Option<Arc<Matrix>>,
}

/// One adapter's factors for the router, for the experts' gate and up, and for their down. Their
/// `starts` divide the ranks among the experts.
pub type ExpertFactors<'a> = [Option<Factors<'a>>; 3];

/// One expert of one token.
#[derive(Clone, Copy)]
struct Choice {
    expert: usize,
    token: usize,
    weight: f32,
}

impl Experts {
    pub(super) fn fits(&self, hidden: usize) -> bool {
        let (Router { matrix, bias, top_k, .. }, count) = (&self.router, self.routed.len());
        let form = |GatedMlp { gate_up, down, .. }: &GatedMlp| {
            [gate_up, down].map(|matrix| (matrix.inputs, matrix.dtype, matrix.parts.len()))
        };
        (matrix.inputs, matrix.outputs) == (hidden, count)
            && (1..=count).contains(top_k)
            && bias.as_ref().is_none_or(|bias| bias.len() == count)
            && self.routed.iter().chain(&self.shared).all(|mlp| mlp.fits(hidden))
            && self.routed.iter().all(|mlp| form(mlp) == form(&self.routed[0]))
            && self.shared_gate.as_ref().is_none_or(|gate| {
                self.shared.is_some() && (gate.inputs, gate.outputs) == (hidden, 1)
            })
    }

    pub(super) fn check(&self, factors: &[ExpertFactors], has_members: bool) -> Result<()> {
        require!(has_members || factors.is_empty(), "each token needs an adapter, or -1");
        let (GatedMlp { gate_up, down, .. }, last) = (&self.routed[0], self.routed.len() - 1);
        let matrices = [(&self.router.matrix, 0), (gate_up, last), (down, last)];
        for (factors, (matrix, last)) in factors.iter().flatten().zip(matrices.iter().cycle()) {
            Adapters { members: &[*last as i32], factors: &[*factors] }.check(1, &[matrix])?;
        }
        Ok(())
    }

    /// The result for some rows. `adapters` begin with the shared expert's, and `factors` are by
    /// member.
    #[inline(always)]
    pub(super) fn apply<S: Simd>(
        &self,
        simd: S,
        x: &[f32],
        adapters: Adapters,
        factors: &[ExpertFactors],
        threads: usize,
    ) -> Vec<f32> {
        let (matrix, width) = (&self.router.matrix, self.router.matrix.inputs);
        let own = OwnFactors { members: adapters.members, factors };
        let mut logits = matrix.multiply(x, threads);
        own.add(simd, (0, 0), matrix, 0..x.len() / width, x, &mut logits);
        let mut choices = self.router.choose(simd, &mut logits);
        choices.sort_by_key(|choice| choice.expert);

        let groups = choices.chunk_by(|a, b| a.expert == b.expert);
        let groups = groups.flat_map(|group| group.chunks(MAX_BLOCK_ROWS));
        let mut groups: Vec<_> = groups.map(|group| (group, Vec::new())).collect();
        let is_even = groups.len().is_multiple_of(threads.max(1)) || groups.len() >= 4 * threads;
        let (outer, inner) = if is_even { (threads, 1) } else { (1, threads) };
        threads::for_each_item(outer, groups.iter_mut(), |(group, y)| {
            simd.enable(
                #[inline(always)]
                || *y = self.expert(simd, group, x, own, inner),
            );
        });

        let mut sum = self.shared(simd, x, adapters, threads);
        for (group, y) in &groups {
            for (choice, row) in group.iter().zip(y.chunks_exact(width)) {
                add_scaled(&mut sum[choice.token * width..][..width], choice.weight, row);
            }
        }
        sum
    }

    /// The result of one expert for its `group` of the rows of `x`.
    #[inline(always)]
    fn expert<S: Simd>(
        &self,
        simd: S,
        group: &[Choice],
        x: &[f32],
        own: OwnFactors,
        threads: usize,
    ) -> Vec<f32> {
        let (expert, tokens) = (group[0].expert, group.iter().map(|choice| choice.token));
        let (mlp, width) = (&self.routed[expert], self.router.matrix.inputs);
        let mut rows = Vec::with_capacity(group.len() * width);
        for token in tokens.clone() {
            rows.extend_from_slice(&x[token * width..][..width]);
        }
        let mut y = mlp.gate_up.multiply(&rows, threads);
        own.add(simd, (1, expert), &mlp.gate_up, tokens.clone(), &rows, &mut y);
        let gated = mlp.gated(simd, &y);
        let mut y = mlp.down.multiply(&gated, threads);
        own.add(simd, (2, expert), &mlp.down, tokens, &gated, &mut y);
        y
    }

    /// The result of the shared expert, or zeros.
    fn shared<S: Simd>(&self, simd: S, x: &[f32], adapters: Adapters, threads: usize) -> Vec<f32> {
        let (mut sum, width) = (vec![0.0; x.len()], self.router.matrix.inputs);
        let Some(mlp) = &self.shared else { return sum };
        for_each_block(&mut sum, width, threads, |first, sum, threads| {
            let (x, adapters) = (&x[first * width..][..sum.len()], adapters.from(first, 0));
            simd.enable(
                #[inline(always)]
                || {
                    let mut weights = vec![1.0; x.len() / width];
                    if let Some(gate) = &self.shared_gate {
                        let earlier = mlp.gate_up.parts.len() + mlp.down.parts.len();
                        weights = adapters.from(0, earlier).multiply(simd, gate, x, threads);
                        sigmoid(simd, &mut weights);
                    }
                    let y = mlp.apply(simd, x, adapters, threads);
                    let rows = sum.chunks_exact_mut(width).zip(y.chunks_exact(width));
                    for ((sum, y), weight) in rows.zip(weights) {
                        add_scaled(sum, weight, y);
                    }
                },
            );
        });
        sum
    }
}

impl Router {
    /// Each token's experts. Of two that tie, the first is taken.
    #[inline(always)]
    fn choose<S: Simd>(&self, simd: S, logits: &mut [f32]) -> Vec<Choice> {
        let count = self.matrix.outputs;
        let (mut choices, mut keys) = (Vec::new(), vec![0.0; count]);
        for (token, scores) in logits.chunks_exact_mut(count).enumerate() {
            keys.copy_from_slice(scores);
            if self.is_softmax {
                softmax(simd, scores);
            } else {
                sigmoid(simd, scores);
            }
            if let Some(bias) = &self.bias {
                keys.copy_from_slice(scores);
                add_scaled(&mut keys, 1.0, bias);
            }
            let first = choices.len();
            for _ in 0..self.top_k {
                let better = |best, i| if keys[i] > keys[best] { i } else { best };
                let expert = (1..count).fold(0, better);
                keys[expert] = f32::NEG_INFINITY;
                choices.push(Choice { expert, token, weight: scores[expert] });
            }
            let sum: f32 = choices[first..].iter().map(|choice| choice.weight).sum();
            let total = self.epsilon.map_or(1.0, |epsilon| sum + epsilon);
            for choice in &mut choices[first..] {
                choice.weight = choice.weight / total * self.scale;
            }
        }
        choices
    }
}

/// The adapters of the router and the routed experts, which have been checked.
#[derive(Clone, Copy)]
struct OwnFactors<'a> {
    members: &'a [i32],
    factors: &'a [ExpertFactors<'a>],
}

impl OwnFactors<'_> {
    /// Adds to the rows of `y`, which are those of `tokens`, their adapters' products with `x`.
    /// `which` is the place of `matrix` in [`ExpertFactors`].
    fn add<S: Simd>(
        self,
        simd: S,
        (which, expert): (usize, usize),
        matrix: &Matrix,
        tokens: impl Iterator<Item = usize> + Clone,
        x: &[f32],
        y: &mut [f32],
    ) {
        for (member, factors) in (0..).zip(self.factors) {
            let ranks = |token| if self.members[token] == member { expert as i32 } else { -1 };
            if factors[which].is_some() {
                let members = &tokens.clone().map(ranks).collect::<Vec<_>>();
                Adapters { members, factors: &[factors[which]] }.add_to(simd, matrix, x, y, 1);
            }
        }
    }
}

#[inline(always)]
fn softmax<S: Simd>(simd: S, row: &mut [f32]) {
    let most = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    for chunk in row.chunks_mut(S::LANES) {
        let power = simd.mul(simd.sub(vector(simd, chunk), simd.splat(most)), simd.splat(LOG2_E));
        chunk.copy_from_slice(&simd.lanes(&[math::exp2(simd, power)])[..chunk.len()]);
    }
    let sum: f32 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= sum);
}

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, row: &mut [f32]) {
    let one = simd.splat(1.0);
    for chunk in row.chunks_mut(S::LANES) {
        let power = simd.min(simd.splat(126.0), simd.mul(vector(simd, chunk), simd.splat(-LOG2_E)));
        let result = simd.div(one, simd.add(one, math::exp2(simd, power)));
        chunk.copy_from_slice(&simd.lanes(&[result])[..chunk.len()]);
    }
}
