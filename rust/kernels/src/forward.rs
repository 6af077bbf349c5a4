//! A forward pass through decoder layers, attention included, on one team of threads.

use crate::attention::Scoring;
use crate::dense::{
    Adapters, Angles, ConvStates, DecoderLayer, ExpertFactors, Mixer, SelfAttention,
};
use crate::element::Dtype;
use crate::error::{Result, require};
use crate::step::Step;
use crate::tensor::Tensor;
use crate::threads;

/// One layer of a pass.
pub struct Stage<'a> {
    /// The layer's weights.
    pub layer: &'a DecoderLayer,
    /// The adapters of its linear layers: the mixer's, the MLP's, and the shared expert's gate.
    pub adapters: Adapters<'a>,
    /// Those of its router and its routed experts, by member.
    pub expert_factors: &'a [ExpertFactors<'a>],
    /// What its mixer knows of earlier tokens.
    pub context: Context<'a>,
}

/// Where a layer keeps what it needs of earlier tokens.
pub enum Context<'a> {
    /// A step on the pool that has its pages, and its index among that pool's layers.
    Pages(&'a Step, usize),
    /// The states of a convolution.
    States(ConvStates<'a>),
}

/// Takes the `[tokens, width]` states of `hidden` through `stages`, and stores their K and V or
/// their new states.
pub fn forward(
    stages: &mut [Stage],
    hidden: &mut [f32],
    tables: &[Angles],
    threads: usize,
) -> Result<()> {
    let (mut projected, mut mixed) = (Scratch::default(), Scratch::default());
    threads::with_team(threads, || {
        for &mut Stage { layer, adapters, expert_factors, ref mut context } in stages {
            let (tokens, dtype, isa) = (layer.tokens(hidden)?, layer.dtype(), layer.isa());
            let (heads, dim) = layer.heads();

            let room = projected.room(dtype, [tokens, heads.iter().sum(), dim]);
            layer.project(hidden, tables, adapters, room, threads)?;
            let inputs @ [q, k, v] = projected.split(dtype, tokens, heads, dim);

            let room = mixed.room(dtype, [tokens, heads[0], dim]);
            match (layer.mixer(), context) {
                (
                    &Mixer::Attention(SelfAttention { scale, softcap, .. }),
                    Context::Pages(step, rank),
                ) => {
                    step.write(*rank, k, Some(v), isa, threads)?;
                    let scoring = Scoring { scale, softcap, sinks: None };
                    step.attend(*rank, q, scoring, room, isa, threads)?;
                }
                (Mixer::Conv(conv), Context::States(states)) => {
                    conv.mix(inputs, states, room, isa)?
                }
                _ => {
                    require!(false, "attention needs pages, and a convolution needs states");
                }
            }
            let [mixed] = mixed.split(dtype, tokens, [heads[0]], dim);
            layer.finish(hidden, mixed, adapters, expert_factors, threads)?;
        }
        Ok(())
    })
}

/// Memory that is aligned for any dtype.
#[derive(Default)]
struct Scratch(Vec<u32>);

impl Scratch {
    fn room(&mut self, dtype: Dtype, shape: [usize; 3]) -> &mut [u8] {
        let size_bytes = shape.iter().product::<usize>() * dtype.size_bytes();
        self.0.resize(size_bytes.div_ceil(size_of::<u32>()), 0);
        // SAFETY: the words have that many bytes, and any bytes are a word.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), size_bytes) }
    }

    /// Splits `[tokens, heads, dim]` into views with the given numbers of heads.
    fn split<const N: usize>(
        &self,
        dtype: Dtype,
        tokens: usize,
        heads: [usize; N],
        dim: usize,
    ) -> [Tensor<'_>; N] {
        let (width, mut start) = (heads.iter().sum::<usize>() * dim, self.0.as_ptr().cast::<u8>());
        assert!(tokens * width * dtype.size_bytes() <= size_of_val(&self.0[..]));
        heads.map(|heads| {
            let strides = [width as isize, dim as isize, 1];
            // SAFETY: the part is within the whole, which is checked above.
            let part = unsafe { Tensor::new(start, dtype, [tokens, heads, dim], strides) };
            start = start.wrapping_add(heads * dim * dtype.size_bytes());
            part
        })
    }
}
