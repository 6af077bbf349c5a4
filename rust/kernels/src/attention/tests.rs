//! Random steps on every instruction set, against attention in `f64` straight from the definition.

use std::ptr;
use std::sync::Arc;

use fastrand::Rng;
use half::{bf16, f16};

use crate::element::Element;
use crate::{Dtype, Isa, LayerShape, Pool, Rows, Scoring, Step, Table, Tensor};

/// Random numbers that `E` holds exactly.
fn draw<E: Element>(rng: &mut Rng, count: usize) -> Vec<E> {
    let wide: Vec<f32> = (0..count).map(|_| rng.f32() * 4.0 - 2.0).collect();
    let mut narrow = vec![E::default(); count];
    E::narrow(&wide, &mut narrow);
    narrow
}

fn nans<E: Element>(count: usize) -> Vec<E> {
    let mut narrow = vec![E::default(); count];
    E::narrow(&vec![f32::NAN; count], &mut narrow);
    narrow
}

fn view<E>(data: &[E], dtype: Dtype, heads: usize, dim: usize) -> Tensor<'_> {
    let (shape, strides) = ([data.len() / (heads * dim), heads, dim], [heads * dim, dim, 1]);
    // SAFETY: the view covers the slice.
    unsafe { Tensor::new(data.as_ptr().cast(), dtype, shape, strides.map(|n| n as isize)) }
}

fn bytes<E>(data: &mut [E]) -> *mut [u8] {
    ptr::slice_from_raw_parts_mut(data.as_mut_ptr().cast(), size_of_val(data))
}

/// One query's attention over the `(key, value)` of each position that it sees.
fn reference<E: Element>(query: &[E], history: &[(&[E], &[E])], scoring: Scoring) -> Vec<f64> {
    let wide = |x: &E| f64::from(x.to_f32());
    let (mut sum, mut out) = (0.0, vec![0.0; history[0].1.len()]);
    for (key, value) in history {
        let dot: f64 = query.iter().zip(*key).map(|(q, k)| wide(q) * wide(k)).sum();
        let score = f64::from(scoring.scale) * dot;
        let weight =
            scoring.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp();
        sum += weight;
        out.iter_mut().zip(*value).for_each(|(out, value)| *out += weight * wide(value));
    }
    out.iter().map(|out| out / sum).collect()
}

fn check<E: Element>(seed: u64, dtype: Dtype, tolerance: f64) {
    let rng = &mut Rng::with_seed(seed);
    let mut dim = || [rng.usize(1..=256), rng.usize(1..=70), 64][rng.usize(..3)];
    let (key_dim, value_dim) = (dim(), dim());
    let (heads, group, tokens_per_block) =
        (rng.usize(1..=3), rng.usize(1..=7), 1 << rng.usize(..7));
    let scoring =
        Scoring { scale: 3.0 / (key_dim as f32).sqrt(), softcap: rng.bool().then_some(5.0) };

    // A long decode, a few drafts, a prefill, and then rows that share their first blocks.
    let common = tokens_per_block * rng.usize(1..=128 / tokens_per_block);
    let mut lens = vec![rng.usize(1..400), rng.usize(4..200), rng.usize(40..140)];
    let mut queries = vec![1, rng.usize(2..=4), rng.usize(5..=40)];
    let shared = [lens.len(), rng.usize(2..12), common];
    lens.extend((0..shared[1]).map(|_| common + rng.usize(1..40)));
    queries.resize(lens.len(), 1);
    let width = lens.iter().max().unwrap().div_ceil(tokens_per_block);
    let mut table: Vec<i32> = (1..=(lens.len() * width) as i32).collect();
    rng.shuffle(&mut table);
    for row in shared[0]..lens.len() {
        table.copy_within(
            shared[0] * width..shared[0] * width + common / tokens_per_block,
            row * width,
        );
    }
    let slot = |row: usize, position: usize| {
        table[row * width + position / tokens_per_block] as usize * tokens_per_block
            + position % tokens_per_block
    };

    let num_slots = (table.len() + 1) * tokens_per_block;
    let mut pages = nans::<E>(num_slots * heads * (key_dim + value_dim));
    let mut pool = Pool::new(dtype, table.len() + 1, tokens_per_block).unwrap();
    // SAFETY: `pages` outlives the pool, and is not used otherwise.
    unsafe { pool.add_layer(LayerShape { heads, key_dim, value_dim }, bytes(&mut pages)) }.unwrap();
    let pool = Arc::new(pool);
    let plan = |queries: &[usize], shared_prefixes: &[[i32; 3]]| {
        let (mut query_starts, mut slots) = (vec![0], Vec::new());
        for (row, (&len, queries)) in lens.iter().zip(queries).enumerate() {
            slots.extend((len - queries..len).map(|position| slot(row, position) as i64));
            query_starts.push(slots.len() as i32);
        }
        let rows = Rows {
            query_starts: &query_starts,
            seq_lens: &lens.iter().map(|&len| len as i32).collect::<Vec<_>>(),
            block_table: Table { entries: &table, width },
            slots: &slots,
            shared_prefixes,
            indirection: None,
        };
        (Step::new(Arc::clone(&pool), &rows).unwrap(), slots)
    };

    let (fill, slots) = plan(&lens, &[]);
    let (k, v) = (
        draw::<E>(rng, slots.len() * heads * key_dim),
        draw::<E>(rng, slots.len() * heads * value_dim),
    );
    fill.write(0, view(&k, dtype, heads, key_dim), view(&v, dtype, heads, value_dim), 2).unwrap();
    let mut last_written = vec![usize::MAX; num_slots];
    slots.iter().enumerate().for_each(|(token, &slot)| last_written[slot as usize] = token);

    let (step, slots) = plan(&queries, &[shared.map(|n| n as i32)]);
    let q = draw::<E>(rng, slots.len() * heads * group * key_dim);
    let (mut expected, mut q_heads) = (Vec::new(), q.chunks(key_dim));
    for (row, (&len, queries)) in lens.iter().zip(queries).enumerate() {
        for (position, head) in
            (len - queries..len).flat_map(|p| (0..heads * group).map(move |h| (p, h)))
        {
            let history: Vec<_> = (0..=position)
                .map(|seen| last_written[slot(row, seen)] * heads + head / group)
                .map(|i| (&k[i * key_dim..][..key_dim], &v[i * value_dim..][..value_dim]))
                .collect();
            expected.extend(reference(q_heads.next().unwrap(), &history, scoring));
        }
    }

    for isa in Isa::available() {
        let (mut out, threads) = (nans::<E>(expected.len()), [1, 2, 9][rng.usize(..3)]);
        // SAFETY: nothing else uses `out` meanwhile, and any bytes are an `E`.
        let out_bytes = unsafe { &mut *bytes(&mut out) };
        step.attend(0, view(&q, dtype, heads * group, key_dim), scoring, out_bytes, isa, threads)
            .unwrap();
        for (i, (out, expected)) in out.iter().zip(&expected).enumerate() {
            let error = (f64::from(out.to_f32()) - expected).abs();
            assert!(
                error < 2e-5 + tolerance * expected.abs(),
                "seed {seed}, {}: element {i} is off by {error}",
                isa.name()
            );
        }
    }
}

#[test]
fn float32_equals_the_definition() {
    (0..20).for_each(|seed| check::<f32>(seed, Dtype::Float32, 0.0));
}

#[test]
fn bfloat16_is_rounded_only_once() {
    (20..40).for_each(|seed| check::<bf16>(seed, Dtype::BFloat16, 1.0 / 256.0));
}

#[test]
fn float16_is_rounded_only_once() {
    (40..60).for_each(|seed| check::<f16>(seed, Dtype::Float16, 1.0 / 2048.0));
}
