//! A gated short convolution, as LFM2 has it: `c * conv(b * x)`, with one filter for each channel.
//!
//! A sequence's state is its last inputs `b * x`. Each input is rounded to the state's dtype before
//! it is used, so a result does not depend on where the steps were cut.

use crate::error::{Result, require};
use crate::simd::{Isa, Kernel, Simd};
use crate::tensor::Tensor;

/// The filters of a causal convolution.
#[derive(Clone, Debug)]
pub struct ShortConv {
    /// `[taps, channels]`. The last tap is the token's own.
    weight: Vec<f32>,
    bias: Vec<f32>,
}

/// A step's sequences, and their states in one layer.
pub struct ConvStates<'a> {
    /// Where each sequence's tokens begin, and where the last one's end.
    pub starts: &'a [usize],
    /// `[sequences, 1, channels * taps]`: the states before the step.
    pub old: Tensor<'a>,
    /// Room for the states after it.
    pub new: &'a mut [u8],
}

impl ShortConv {
    /// Takes `[taps, channels]`, and a bias for each channel.
    pub fn new(weight: Vec<f32>, bias: Vec<f32>) -> Result<Self> {
        require!(
            !weight.is_empty() && weight.len().is_multiple_of(bias.len()),
            "a convolution's weight does not fit its bias"
        );
        Ok(Self { weight, bias })
    }

    pub(super) fn channels(&self) -> usize {
        self.bias.len()
    }

    /// Fills `out` and the new states, given `b`, `c` and `x`, each `[tokens, 1, channels]`.
    pub(crate) fn mix(
        &self,
        inputs: [Tensor; 3],
        states: &mut ConvStates,
        out: &mut [u8],
        isa: Isa,
    ) -> Result<()> {
        let (dtype, [tokens, ..]) = (inputs[0].dtype(), inputs[0].shape());
        let starts = states.starts;
        require!(
            starts.first() == Some(&0) && starts.last() == Some(&tokens) && starts.is_sorted(),
            "the sequences do not divide {tokens} tokens"
        );
        for input in inputs {
            input.expect("a convolution's input", dtype, [tokens, 1, self.channels()])?;
        }
        dtype.require_room(out, [tokens, 1, self.channels()])?;
        let shape = [starts.len() - 1, 1, self.weight.len()];
        states.old.expect("the state", dtype, shape)?;
        dtype.require_room(states.new, shape)?;
        isa.run(Mix { conv: self, inputs, starts, old: states.old, new: states.new, out });
        Ok(())
    }
}

struct Mix<'a> {
    conv: &'a ShortConv,
    inputs: [Tensor<'a>; 3],
    starts: &'a [usize],
    old: Tensor<'a>,
    new: &'a mut [u8],
    out: &'a mut [u8],
}

impl Kernel for Mix<'_> {
    fn run<S: Simd>(self, simd: S) {
        let Self { conv: ShortConv { weight, bias }, inputs: [b, c, x], starts, old, new, out } =
            self;
        let (dtype, channels, taps) = (old.dtype(), bias.len(), weight.len() / bias.len());
        let row_bytes = channels * dtype.size_bytes();
        let (mut state, mut window) = (vec![0.0; weight.len()], vec![vec![0.0; channels]; taps]);
        let (mut gate, mut sum) = (vec![0.0; channels], vec![0.0; channels]);
        simd.enable(
            #[inline(always)]
            || {
                for (sequence, new) in new.chunks_exact_mut(taps * row_bytes).enumerate() {
                    // SAFETY: `mix` has found a state for each sequence.
                    unsafe { old.widen_head(simd, sequence, 0, &mut state) };
                    for (tap, row) in window.iter_mut().enumerate() {
                        for (to, own) in row.iter_mut().zip(state.chunks_exact(taps)) {
                            *to = own[tap];
                        }
                    }
                    for token in starts[sequence]..starts[sequence + 1] {
                        window.rotate_left(1);
                        let newest = &mut window[taps - 1];
                        let out = out[token * row_bytes..][..row_bytes].as_mut_ptr();
                        // SAFETY: `mix` has found the token in each input. Its aligned row of `out`
                        // holds the product meanwhile, which rounds that.
                        unsafe {
                            b.widen_head(simd, token, 0, &mut gate);
                            x.widen_head(simd, token, 0, newest);
                            multiply(newest, &gate);
                            dtype.narrow(newest, out);
                            Tensor::new(out, dtype, [1, 1, channels], [0, 0, 1])
                                .widen_head(simd, 0, 0, newest);
                            c.widen_head(simd, token, 0, &mut gate);
                        }
                        sum.copy_from_slice(bias);
                        for (row, weight) in window.iter().zip(weight.chunks_exact(channels)) {
                            for ((sum, x), weight) in sum.iter_mut().zip(row).zip(weight) {
                                *sum += x * weight;
                            }
                        }
                        multiply(&mut sum, &gate);
                        // SAFETY: as above.
                        unsafe { dtype.narrow(&sum, out) };
                    }
                    for (tap, row) in window.iter().enumerate() {
                        for (from, own) in row.iter().zip(state.chunks_exact_mut(taps)) {
                            own[tap] = *from;
                        }
                    }
                    // SAFETY: `new` is one state long, and aligned.
                    unsafe { dtype.narrow(&state, new.as_mut_ptr()) };
                }
            },
        );
    }
}

#[inline(always)]
fn multiply(to: &mut [f32], by: &[f32]) {
    to.iter_mut().zip(by).for_each(|(to, by)| *to *= by);
}
