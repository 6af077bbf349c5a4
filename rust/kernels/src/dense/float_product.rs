//! A product with weights in a float format.

use std::marker::PhantomData;

use half::{bf16, f16};

use super::multipliers::{Multiplier, RUN, Sums, Widening};
use super::panels::Format;
use super::product::{Pass, Passes, Product};
use crate::element::Dtype;
use crate::simd::{Isa, Kernel, Simd};

pub(super) fn panel_width(isa: Isa) -> usize {
    struct Width<'a>(&'a mut usize);

    impl Kernel for Width<'_> {
        fn run<S: Simd>(self, _: S) {
            *self.0 = 2 * S::LANES;
        }
    }

    let mut width = 0;
    isa.run(Width(&mut width));
    width
}

/// `dtype` is the model's, and `isa` the one whose width the panels have.
pub(super) fn run(product: Product, dtype: Dtype, isa: Isa) {
    match dtype {
        #[cfg(target_arch = "x86_64")]
        Dtype::BFloat16 if isa.bf16_dot().is_some() => {
            isa.bf16_dot().into_iter().for_each(|dot| run_on(&product, dot));
        }
        _ => isa.run(product),
    }
}

impl Kernel for Product<'_> {
    fn run<S: Simd>(self, simd: S) {
        match self.panels.format {
            Format::Float32 => run_on(&self, Widening::<S, f32, false>(simd, PhantomData)),
            Format::Float16 => run_on(&self, Widening::<S, f16, false>(simd, PhantomData)),
            Format::BFloat16 => run_on(&self, Widening::<S, bf16, true>(simd, PhantomData)),
            Format::Int8 => unreachable!("8-bit weights have a product of their own"),
        }
    }
}

fn run_on<M: Multiplier>(product: &Product, multiplier: M) {
    let inputs = product.panels.inputs;
    let count = inputs.div_ceil(RUN);
    let mut runs = vec![[M::Input::default(); RUN]; count * product.rows];
    multiplier.enable(
        #[inline(always)]
        || {
            for rows in product.row_ranges(FloatPasses::<M>::MAX_ROWS) {
                for row in rows.clone() {
                    let (whole, rest) = product.x[row * inputs..][..inputs].as_chunks::<RUN>();
                    let place = |run| rows.start * count + run * rows.len() + row - rows.start;
                    for (run, from) in whole.iter().enumerate() {
                        for (to, &from) in runs[place(run)].iter_mut().zip(from) {
                            *to = M::input(from);
                        }
                    }
                    for (i, &from) in rest.iter().enumerate() {
                        runs[place(whole.len())][i] = M::input(from);
                    }
                }
            }
        },
    );
    product.divide(&FloatPasses { product, multiplier, runs }, FloatPasses::<M>::PAIR_BYTES);
}

struct FloatPasses<'a, M: Multiplier> {
    product: &'a Product<'a>,
    multiplier: M,
    /// The input as `[pass, run, row]`, padded with zeros, which a pass reads front to back.
    runs: Vec<[M::Input; RUN]>,
}

impl<M: Multiplier> Passes for FloatPasses<'_, M> {
    const MAX_ROWS: usize = if M::Simd::REGISTERS >= 32 { 8 } else { 6 };

    fn run<const R: usize, const PREFETCHES: bool>(&self, mut pass: Pass) {
        self.multiplier.enable(
            #[inline(always)]
            || {
                for (row, sums) in self.sums::<R, PREFETCHES>(&mut pass).iter().enumerate() {
                    self.product.store(&pass, row, self.multiplier.simd().lanes(sums));
                }
            },
        );
    }
}

impl<M: Multiplier> FloatPasses<'_, M> {
    const WIDTH: usize = 2 * M::Simd::LANES;
    const PAIR_BYTES: usize = 2 * Self::WIDTH * size_of::<M::Weight>();

    #[inline(always)]
    fn sums<const R: usize, const PREFETCHES: bool>(&self, pass: &mut Pass) -> [Sums<M>; R] {
        let (panels, simd) = (self.product.panels, self.multiplier.simd());
        let count = panels.inputs.div_ceil(RUN);
        let bias = panels.bias[pass.first_column..][..Self::WIDTH].as_ptr();
        // SAFETY: the slice is two vectors long.
        let mut sums = [unsafe { [simd.load(bias), simd.load(bias.add(M::Simd::LANES))] }; R];
        for runs in self.runs[pass.first_row * count..][..R * count].as_chunks::<R>().0 {
            for pair in 0..RUN / 2 {
                // SAFETY: the panel has the weights of each pair of each run.
                unsafe { self.multiplier.add_pair(&mut sums, pass.weights.cast(), runs, pair) };
                pass.advance::<PREFETCHES>(Self::PAIR_BYTES);
            }
        }
        sums
    }
}
