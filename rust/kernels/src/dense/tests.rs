//! Products on every instruction set, against plain sums. Python's tests check whole layers.

use half::bf16;

use super::Matrix;
use super::int8_product::GROUP;
use crate::error::Result;
use crate::{Dtype, Isa, Tensor};

fn stored(dtype: Dtype, values: &[f32]) -> Vec<u32> {
    let mut words = vec![0; values.len()];
    // SAFETY: a word is at least as large as an element.
    unsafe { dtype.narrow(values, words.as_mut_ptr().cast()) };
    words
}

fn view(words: &[u32], dtype: Dtype, rows: usize, width: usize) -> Tensor<'_> {
    assert_eq!(words.len(), rows * width);
    // SAFETY: the words hold so many elements.
    unsafe { Tensor::new(words.as_ptr().cast(), dtype, [rows, 1, width], [width as isize, 0, 1]) }
}

fn filled(dtype: Dtype, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Vec<u32> {
    let mut out = vec![0; len];
    // SAFETY: any bytes are a word.
    fill(&mut unsafe { out.align_to_mut::<u8>() }.1[..len * dtype.size_bytes()]).unwrap();
    out
}

/// Small integers keep every sum exact, so the result must be the true one, rounded once.
#[test]
fn a_product_is_exact_for_any_shape() {
    let mut rng = fastrand::Rng::with_seed(0);
    for case in 0..60 {
        let dtype = [Dtype::Float32, Dtype::BFloat16, Dtype::Float16][case % 3];
        let rows = if case % 10 == 9 { rng.usize(90..300) } else { case / 2 };
        let (inputs, outputs) = (rng.usize(1..100), rng.usize(1..100));
        let mut integers = |len| (0..len).map(|_| f32::from(rng.i8(-8..8))).collect::<Vec<_>>();
        let [x, weight, bias] = [rows * inputs, outputs * inputs, outputs].map(&mut integers);
        // Large weights do not fit bf16, and so are stored as they are.
        let factor = if case % 6 == 0 { 257.0 } else { 1.0 };
        let weight: Vec<_> = weight.iter().map(|value| value * factor).collect();
        let sum = |row: usize, output: usize| -> f32 {
            (0..inputs).map(|i| x[row * inputs + i] * weight[output * inputs + i]).sum()
        };
        let expected = [1.0, 0.0].map(|share| {
            let result = |i| sum(i / outputs, i % outputs) + share * bias[i % outputs];
            stored(dtype, &(0..rows * outputs).map(result).collect::<Vec<_>>())
        });

        let (x, weight) = (stored(dtype, &x), stored(dtype, &weight));
        let weight = view(&weight, dtype, outputs, inputs);
        for isa in Isa::available() {
            let threads = 1 + case % 4;
            let matrix =
                Matrix::new(&[(weight, Some(&bias)), (weight, None)], isa, threads).unwrap();
            for (part, expected) in expected.iter().enumerate() {
                let x = view(&x, dtype, rows, inputs);
                let out = filled(dtype, expected.len(), |out| matrix.apply(part, x, out, threads));
                assert!(out == *expected, "case {case} on {}", isa.name());
            }
        }
    }
}

/// Whole numbers that reach 127 in each group lose nothing. They are also the largest factors.
#[test]
fn an_8_bit_product_is_exact_for_any_shape() {
    let mut rng = fastrand::Rng::with_seed(1);
    for rows in 0..30 {
        let (inputs, outputs) = (rng.usize(1..200), rng.usize(1..70));
        let mut integer = |i: usize| {
            let is_extreme = (i % inputs).is_multiple_of(GROUP) || rng.bool();
            f32::from(if is_extreme { [-127, 127][rng.usize(..2)] } else { rng.i8(-127..) })
        };
        let [x, weight] = [rows, outputs].map(|n| (0..n * inputs).map(&mut integer).collect());
        let [x, weight]: [Vec<f32>; 2] = [x, weight];
        let sum = |row: usize, output: usize| -> f32 {
            (0..inputs).map(|i| x[row * inputs + i] * weight[output * inputs + i]).sum()
        };
        let expected: Vec<_> =
            (0..rows * 2 * outputs).map(|i| sum(i / (2 * outputs), i % outputs)).collect();
        let weight = stored(Dtype::Float32, &weight);
        let layer = (view(&weight, Dtype::Float32, outputs, inputs), None);
        for isa in Isa::available() {
            let matrix = Matrix::int8(&[layer, layer], isa, 2).unwrap();
            assert!(matrix.multiply(&x, 1 + rows % 3) == expected, "{rows} on {}", isa.name());
        }
    }
}

#[test]
fn a_part_is_read_back_and_replaced_alone() {
    let mut rng = fastrand::Rng::with_seed(2);
    for dtype in [Dtype::Float32, Dtype::BFloat16, Dtype::Float16].repeat(3) {
        let (inputs, outputs) = (rng.usize(1..100), rng.usize(1..70));
        let len = inputs * outputs;
        // The first fits bf16, and the second makes a matrix of float32 widen.
        let old = stored(dtype, &(0..len).map(|_| f32::from(rng.i8(..))).collect::<Vec<_>>());
        let new = stored(dtype, &(0..len).map(|_| rng.f32()).collect::<Vec<_>>());
        for isa in Isa::available() {
            let matrix = Matrix::new(&[(view(&old, dtype, outputs, inputs), None); 3], isa, 2);
            let matrix = matrix.unwrap();
            matrix.set_weight(1, view(&new, dtype, outputs, inputs), 2).unwrap();
            let rows: Vec<_> = (0..outputs).collect();
            for (part, expected) in [&old, &new, &old].into_iter().enumerate() {
                assert!(filled(dtype, len, |out| matrix.read_weight(part, out, 2)) == *expected);
                assert!(filled(dtype, len, |out| matrix.read_rows(part, &rows, out)) == *expected);
            }
        }
    }
}

#[test]
fn rounding_to_bf16_is_the_libraries() {
    let lows = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
    for bits in (0..=0xffff_u32).flat_map(|high| lows.map(|low| high << 16 | low)) {
        let value = f32::from_bits(bits);
        assert_eq!(crate::element::round_to_bf16(value).to_bits(), bf16::from_f32(value).to_bits());
    }
}
