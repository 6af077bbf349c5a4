//! A product with 8-bit weights.
//!
//! Each *group* of an output's weights, and of a row's inputs, is rounded to 8 bits with a scale of
//! its own. So a large value costs only its neighbours their precision, and no row bears on another.
//! A group's sums are exact integers, whatever the instructions. They are scaled and added in `f32`.

use half::bf16;

use super::panels::INT8_OFFSET;
use super::product::{Pass, Passes, Product};
use super::rounding::{round_to_int8, scale_of};
use crate::element::Element;
use crate::simd::{ByteDot, ByteKernel, Isa, Simd};

pub(super) const GROUP: usize = 32;

pub(super) fn panel_width(isa: Isa) -> usize {
    struct Width;

    impl ByteKernel for Width {
        type Output = usize;

        fn run<D: ByteDot>(self, _: D) -> usize {
            2 * D::Simd::LANES
        }
    }

    isa.run_bytes(Width)
}

/// `isa` is the one whose width the panels have.
pub(super) fn run(product: Product, isa: Isa) {
    isa.run_bytes(product);
}

impl ByteKernel for Product<'_> {
    type Output = ();

    fn run<D: ByteDot>(self, dot: D) {
        let inputs = self.panels.inputs;
        let count = inputs.div_ceil(GROUP);
        let mut groups = Vec::with_capacity(count * self.rows);
        dot.enable(
            #[inline(always)]
            || {
                for rows in self.row_ranges(D::MAX_ROWS) {
                    for group in 0..count {
                        for row in rows.clone() {
                            let rest = &self.x[row * inputs..][group * GROUP..inputs];
                            let mut padded = [0.0; GROUP];
                            let values = rest.first_chunk().unwrap_or_else(|| {
                                padded[..rest.len()].copy_from_slice(rest);
                                &padded
                            });
                            groups.push(Group::new(values));
                        }
                    }
                }
            },
        );
        let passes = Int8Passes { product: &self, dot, groups };
        self.divide(&passes, Int8Passes::<D>::STEP_BYTES);
    }
}

struct Group {
    values: [i8; GROUP],
    scale: f32,
    /// What the weights' offset adds to a sum, negated.
    correction: i32,
}

impl Group {
    #[inline(always)]
    fn new(floats: &[f32; GROUP]) -> Self {
        let (scale, mut values, mut sum) = (scale_of(floats), [0; GROUP], 0);
        let inverse = scale.recip();
        for (to, from) in values.iter_mut().zip(floats) {
            *to = round_to_int8(from * inverse);
            sum += i32::from(*to);
        }
        Self { values, scale, correction: -sum * i32::from(INT8_OFFSET) }
    }
}

struct Int8Passes<'a, D> {
    product: &'a Product<'a>,
    dot: D,
    /// The input as `[pass, group, row]`, which a pass reads front to back.
    groups: Vec<Group>,
}

type Sums<D> = [<<D as ByteDot>::Simd as Simd>::Vector; 2];

impl<D: ByteDot> Passes for Int8Passes<'_, D> {
    const MAX_ROWS: usize = D::MAX_ROWS;

    fn run<const R: usize, const PREFETCHES: bool>(&self, mut pass: Pass) {
        self.dot.enable(
            #[inline(always)]
            || {
                for (row, sums) in self.sums::<R, PREFETCHES>(&mut pass).iter().enumerate() {
                    self.product.store(&pass, row, self.dot.simd().lanes(sums));
                }
            },
        );
    }
}

impl<D: ByteDot> Int8Passes<'_, D> {
    /// A word of each of a panel's outputs.
    const STEP_BYTES: usize = 2 * D::Simd::LANES * 4;

    #[inline(always)]
    fn sums<const R: usize, const PREFETCHES: bool>(&self, pass: &mut Pass) -> [Sums<D>; R] {
        let (dot, simd) = (self.dot, self.dot.simd());
        let (panels, lanes) = (self.product.panels, D::Simd::LANES);
        let count = panels.inputs.div_ceil(GROUP);
        let bias = panels.bias[pass.first_column..][..2 * lanes].as_ptr();
        // SAFETY: the slice is two vectors long.
        let mut sums = [unsafe { [simd.load(bias), simd.load(bias.add(lanes))] }; R];
        let groups = self.groups[pass.first_row * count..][..R * count].as_chunks::<R>().0;
        let scales = panels.scales(pass.first_column).chunks_exact(2 * lanes);
        for (groups, scales) in groups.iter().zip(scales) {
            let mut exact = [[dot.start(0); 2]; R];
            for (exact, group) in exact.iter_mut().zip(groups) {
                *exact = [dot.start(group.correction); 2];
            }
            for word in 0..GROUP / 4 {
                // SAFETY: the panel has two vectors for each word of each group.
                let [a, b] = unsafe {
                    [dot.load(pass.weights), dot.load(pass.weights.add(Self::STEP_BYTES / 2))]
                };
                for (exact, group) in exact.iter_mut().zip(groups) {
                    let x = &group.values.as_chunks().0[word];
                    *exact = [dot.add(exact[0], a, x), dot.add(exact[1], b, x)];
                }
                pass.advance::<PREFETCHES>(Self::STEP_BYTES);
            }
            // SAFETY: the scales are a chunk.
            let scales = unsafe { bf16::load_chunk(simd, scales.as_ptr()) };
            for ((sums, exact), group) in sums.iter_mut().zip(exact).zip(groups) {
                for half in 0..2 {
                    let scaled = simd.mul(dot.to_floats(exact[half]), scales[half]);
                    sums[half] = simd.mul_add(scaled, simd.splat(group.scale), sums[half]);
                }
            }
        }
        sums
    }
}
