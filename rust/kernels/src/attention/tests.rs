//! Random steps on every instruction set, against attention in `f64` straight from the definition.

use std::ptr;
use std::sync::Arc;

use fastrand::Rng;
use half::{bf16, f16};

use crate::element::Element;
use crate::fp8::Fp8;
use crate::{Blocks, Dtype, Isa, LayerFormat, Pool, Rows, Scoring, Step, Table, Tensor, Window};

fn narrow<E: Element + Default>(dtype: Dtype, wide: &[f32]) -> Vec<E> {
    let mut narrow = vec![E::default(); wide.len()];
    // SAFETY: `E` is the type of `dtype`, and the lengths agree.
    unsafe { dtype.narrow(wide, narrow.as_mut_ptr().cast()) };
    narrow
}

/// Random numbers that `E` holds exactly.
fn draw<E: Element + Default>(rng: &mut Rng, dtype: Dtype, count: usize) -> Vec<E> {
    narrow(dtype, &(0..count).map(|_| rng.f32() * 4.0 - 2.0).collect::<Vec<_>>())
}

/// The numbers that pages give back for `data`.
fn as_stored<E: Element>(data: &[E], fp8_scale: Option<f32>) -> Vec<f64> {
    let through = |x: f32, scale: f32| Fp8::saturating_from(x / scale).load() * Fp8::UNIT * scale;
    data.iter()
        .map(|x| fp8_scale.map_or(x.load(), |scale| through(x.load(), scale)).into())
        .collect()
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
fn reference(
    query: &[f64],
    head: usize,
    history: &[(&[f64], &[f64])],
    scoring: Scoring,
) -> Vec<f64> {
    let mut sum = scoring.sinks.map_or(0.0, |sinks| f64::from(sinks[head]).exp());
    let mut out = vec![0.0; history[0].1.len()];
    for (key, value) in history {
        let dot: f64 = query.iter().zip(*key).map(|(q, k)| q * k).sum();
        let score = f64::from(scoring.scale) * dot;
        let weight =
            scoring.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp();
        sum += weight;
        out.iter_mut().zip(*value).for_each(|(out, value)| *out += weight * value);
    }
    out.iter().map(|out| out / sum).collect()
}

fn check<E: Element + Default>(seed: u64, dtype: Dtype, tolerance: f64) {
    let rng = &mut Rng::with_seed(seed);
    let mut dim =
        || [rng.usize(1..=512), rng.usize(1..=70), 64, 16 * rng.usize(2..9)][rng.usize(..4)];
    let (key_dim, value_dim) = (dim(), dim());
    let (heads, group, tokens_per_block) =
        (rng.usize(1..=3), rng.usize(1..=7), 1 << rng.usize(..7));
    let (is_latent, fp8_scales) = (seed % 4 == 3, seed.is_multiple_of(3).then_some([0.01, 0.3]));
    let (heads, key_dim) = if is_latent { (1, value_dim + key_dim - 1) } else { (heads, key_dim) };
    let format = LayerFormat { heads, key_dim, value_dim, is_latent, fp8_scales };
    let sink_tokens = [0, rng.usize(..6), rng.usize(..150)][rng.usize(..3)];
    let size = [usize::MAX, rng.usize(1..20), rng.usize(1..200)][rng.usize(..3)];
    let is_chunked = seed % 5 < 2;
    let sees = |position: usize, seen: usize| {
        if is_chunked { position / size == seen / size } else { position - seen < size }
    };
    let sinks = draw::<f32>(rng, Dtype::Float32, heads * group);
    let scoring = Scoring {
        scale: 3.0 / (key_dim as f32).sqrt(),
        softcap: rng.bool().then_some(5.0),
        sinks: rng.bool().then_some(&sinks),
    };

    // A long decode, a few drafts, a prefill, and then rows that share their first blocks.
    let common = tokens_per_block * rng.usize(1..=128 / tokens_per_block);
    let mut lens = vec![rng.usize(1..400), rng.usize(4..200), rng.usize(40..140)];
    let mut queries = vec![1, rng.usize(2..=4), rng.usize(5..=40)];
    let shared = [lens.len(), rng.usize(2..12), common];
    let own = [1..40, 9..10][rng.usize(..2)].clone();
    lens.extend((0..shared[1]).map(|_| common + rng.usize(own.clone())));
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
    let element_bytes = if fp8_scales.is_some() { 1 } else { dtype.size_bytes() };
    let dims = if is_latent { key_dim } else { key_dim + value_dim };
    let (count, width_bytes) = (table.len() + 1, tokens_per_block * heads * dims * element_bytes);
    let stride_bytes = width_bytes + rng.usize(..3) * element_bytes;
    // Set bits are NaN in every type.
    let mut pages = vec![u32::MAX; (count * stride_bytes).div_ceil(4)];
    let blocks = Blocks { start: pages.as_mut_ptr().cast(), count, width_bytes, stride_bytes };
    let mut pool =
        Pool::new(dtype, count, tokens_per_block, Window { size, sink_tokens, is_chunked })
            .unwrap();
    // SAFETY: `pages` outlives the pool, and is not used otherwise.
    unsafe { pool.add_layer(format, blocks) }.unwrap();
    pool.is_deterministic = seed.is_multiple_of(2);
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
            trees: None,
        };
        (Step::new(Arc::clone(&pool), &rows).unwrap(), slots)
    };

    let (fill, slots) = plan(&lens, &[]);
    let (k, v) = (
        draw::<E>(rng, dtype, slots.len() * heads * key_dim),
        draw::<E>(rng, dtype, slots.len() * heads * value_dim),
    );
    let (isa, v_view) = (Isa::available().next().unwrap(), view(&v, dtype, heads, value_dim));
    fill.write(0, view(&k, dtype, heads, key_dim), (!is_latent).then_some(v_view), isa, 2).unwrap();
    let keys = as_stored(&k, fp8_scales.map(|scales| scales[0]));
    let (values, value_stride) = if is_latent {
        (keys.clone(), key_dim)
    } else {
        (as_stored(&v, fp8_scales.map(|scales| scales[1])), value_dim)
    };
    let mut last_written = vec![usize::MAX; num_slots];
    slots.iter().enumerate().for_each(|(token, &slot)| last_written[slot as usize] = token);

    let (step, slots) = plan(&queries, &[shared.map(|n| n as i32)]);
    let q = draw::<E>(rng, dtype, slots.len() * heads * group * key_dim);
    let exact_q = as_stored(&q, None);
    let (mut expected, mut q_heads) = (Vec::new(), exact_q.chunks(key_dim));
    for (row, (&len, queries)) in lens.iter().zip(&queries).enumerate() {
        for (position, head) in
            (len - queries..len).flat_map(|p| (0..heads * group).map(move |h| (p, h)))
        {
            let history: Vec<_> = (0..=position)
                .filter(|&seen| sees(position, seen) || seen < sink_tokens)
                .map(|seen| last_written[slot(row, seen)] * heads + head / group)
                .map(|i| {
                    (&keys[i * key_dim..][..key_dim], &values[i * value_stride..][..value_dim])
                })
                .collect();
            expected.extend(reference(q_heads.next().unwrap(), head, &history, scoring));
        }
    }

    let mut attend = |step: &Step, q: &[E], isa| {
        let mut out = narrow::<E>(dtype, &vec![f32::NAN; q.len() / key_dim * value_dim]);
        let threads = [1, 2, 9][rng.usize(..3)];
        // SAFETY: nothing else uses `out` meanwhile, and any bytes are an `E`.
        let out_bytes = unsafe { &mut *bytes(&mut out) };
        step.attend(0, view(q, dtype, heads * group, key_dim), scoring, out_bytes, isa, threads)
            .unwrap();
        out
    };
    for isa in Isa::available() {
        let out = attend(&step, &q, isa);
        if pool.is_deterministic {
            // Each row's last token gets the same bits as a decode step that shares nothing.
            let alone = plan(&vec![1; lens.len()], &[]).0;
            let last = |all: &[E], dim: usize| -> Vec<E> {
                let mut tokens = all.chunks(heads * group * dim);
                queries.iter().flat_map(|n| tokens.nth(n - 1).unwrap()).copied().collect()
            };
            let [together, alone] =
                [last(&out, value_dim), attend(&alone, &last(&q, key_dim), isa)];
            let is_same = together.iter().zip(&alone).all(|(a, b)| a.load() == b.load());
            assert!(is_same, "seed {seed}, {}: the step changes a result", isa.name());
        }
        for (i, (out, expected)) in out.iter().zip(&expected).enumerate() {
            let error = (f64::from(out.load()) - expected).abs();
            // Dot products of bf16 round the weights too. That moves a result by the same share of
            // the values' mean deviation, which is at most 2.
            let rounds_weights = dtype == Dtype::BFloat16 && isa.name() == "avx512";
            let deviation = if rounds_weights { 2.0 } else { 0.0 };
            assert!(
                error < 2e-5 + tolerance * (expected.abs() + deviation),
                "seed {seed}, {}: element {i} is off by {error}",
                isa.name()
            );
        }
    }
}

#[test]
fn float32_equals_the_definition() {
    (0..40).for_each(|seed| check::<f32>(seed, Dtype::Float32, 0.0));
}

#[test]
fn bfloat16_is_within_rounding() {
    (40..80).for_each(|seed| check::<bf16>(seed, Dtype::BFloat16, 1.0 / 256.0));
}

#[test]
fn float16_is_rounded_only_once() {
    (80..120).for_each(|seed| check::<f16>(seed, Dtype::Float16, 1.0 / 2048.0));
}
