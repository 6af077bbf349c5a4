//! The parts of a model that treat each token alone: linear layers, and a decoder layer around
//! its attention.
//!
//! Activations are rows of `f32`, taken a *block* at a time so that they stay in the cache from one
//! product to the next. A row's result never depends on the other rows, nor on the threads.

mod conv;
mod experts;
mod float_product;
mod int8_product;
mod layer;
mod lora;
mod matrix;
mod mlp;
mod multipliers;
mod panels;
mod product;
mod rounding;
mod rows;
#[cfg(test)]
mod tests;

pub use conv::{ConvStates, ShortConv};
pub use experts::{ExpertFactors, Experts, Router};
pub use layer::{
    Angles, DecoderLayer, FeedForward, LayerWeights, Mixer, Residual, Rotation, SelfAttention,
};
pub use lora::{Adapters, Factors};
pub use matrix::{Linear, Matrix};
pub use mlp::{Activation, GatedMlp};
pub use rows::{Norm, softcap};

use crate::threads;

/// A block has enough rows to pay for fetching the weights, and few enough to stay in the cache.
const MAX_BLOCK_ROWS: usize = 96;

/// Cuts `rows`, each of `width` items, into blocks, and calls `work` with each block's first row,
/// its items and its threads. If there are many blocks, each gets one thread. If there are few,
/// each gets all the threads.
fn for_each_block<T: Send>(
    rows: &mut [T],
    width: usize,
    threads: usize,
    work: impl Fn(usize, &mut [T], usize) + Sync,
) {
    let (count, threads) = (rows.len() / width, threads.max(1));
    let least = count.div_ceil(MAX_BLOCK_ROWS).max(1);
    let (outer, inner) =
        if count / MAX_BLOCK_ROWS >= threads { (threads, 1) } else { (1, threads) };
    let height = count.div_ceil(least.next_multiple_of(outer)).max(1);
    let blocks = rows.chunks_mut(height * width).enumerate();
    threads::for_each_item(outer, blocks, |(i, block)| work(i * height, block, inner));
}
