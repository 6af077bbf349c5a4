//! Paged attention, KV copies and linear layers for the CPU.
//!
//! A [`Pool`] describes the pages of every layer. A [`Step`] checks a batch's indices against it
//! once, and then writes and attends layer by layer without checking them again. No address ever
//! depends on what the pages hold. A [`Mover`] copies whole blocks, and knows nothing of layers.
//! A [`Matrix`] and a [`DecoderLayer`] hold weights, and know nothing of pages: [`forward()`] joins
//! the two.

mod attention;
mod dense;
mod element;
mod error;
mod forward;
mod fp8;
mod history;
mod mover;
mod pool;
mod simd;
mod step;
mod streaming;
mod tensor;
mod threads;
mod trees;
mod window;
mod write;

pub use attention::Scoring;
pub use dense::{
    Activation, Adapters, Angles, ConvStates, DecoderLayer, ExpertFactors, Experts, Factors,
    FeedForward, GatedMlp, LayerWeights, Linear, Matrix, Mixer, Norm, Residual, Rotation, Router,
    SelfAttention, ShortConv, softcap,
};
pub use element::Dtype;
pub use error::InvalidArgument;
pub use forward::{Context, Stage, forward};
pub use mover::Mover;
pub use pool::{Blocks, LayerFormat, Pool};
pub use simd::Isa;
pub use step::{Indirection, Rows, Step, Table};
pub use tensor::Tensor;
pub use trees::Trees;
pub use window::Window;
