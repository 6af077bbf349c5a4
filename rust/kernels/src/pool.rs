//! Where each layer's K and V lie, and the copies of tokens within them.
//!
//! A block is its K, `[heads, tokens, key_dim]`, followed by its V, `[heads, tokens, value_dim]`.
//! A latent's block has no V: its values are the first elements of its keys.

use crate::element::Dtype;
use crate::error::{Result, index, require};
use crate::threads;
use crate::window::Window;

const MAX_HEAD_DIM: usize = 512;
pub(crate) const MAX_LATENT_DIM: usize = 1024;
const MAX_TOKENS_PER_BLOCK: usize = 1024;
/// A copy below this size is over before other threads could help.
const MIN_PARALLEL_BYTES: usize = 128 << 10;

/// The shape and the format of a layer's K and V for one token.
#[derive(Clone, Copy, Debug)]
pub struct LayerFormat {
    /// KV heads.
    pub heads: usize,
    /// Elements in one head of K.
    pub key_dim: usize,
    /// Elements in one head of V.
    pub value_dim: usize,
    /// Whether a value is the start of its key, and is not stored.
    pub is_latent: bool,
    /// If set, the pages are FP8, and hold K and V divided by these. A latent uses the first.
    pub fp8_scales: Option<[f32; 2]>,
}

impl LayerFormat {
    fn check(&self) -> Result<()> {
        let Self { heads, key_dim, value_dim, .. } = *self;
        if self.is_latent {
            require!(
                heads == 1 && key_dim <= MAX_LATENT_DIM && (1..=key_dim).contains(&value_dim),
                "a latent needs one head, and 1 <= value_dim <= key_dim <= {MAX_LATENT_DIM}: {self:?}"
            );
        } else {
            require!(
                heads > 0
                    && [key_dim, value_dim].iter().all(|dim| (1..=MAX_HEAD_DIM).contains(dim)),
                "a layer needs at least one head, and dims from 1 to {MAX_HEAD_DIM}: {self:?}"
            );
        }
        let scales = self.scales();
        require!(
            scales.iter().all(|&scale| scale > 0.0 && scale.is_finite()),
            "FP8 scales must be positive and finite in float32, not {scales:?}"
        );
        Ok(())
    }

    /// The factors from what the pages hold to K and to V.
    pub(crate) fn scales(&self) -> [f32; 2] {
        let [key, value] = self.fp8_scales.unwrap_or([1.0; 2]);
        [key, if self.is_latent { key } else { value }]
    }
}

/// The memory of a layer's blocks. The bytes between blocks are never touched.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// The first block.
    pub start: *mut u8,
    /// The number of blocks.
    pub count: usize,
    /// The size of a block.
    pub width_bytes: usize,
    /// The distance from the start of one block to the start of the next.
    pub stride_bytes: usize,
}

/// The place of one token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub block: usize,
    pub offset: usize,
}

/// A layer's K, or its V. Strides count bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plane {
    start: *mut u8,
    block_stride: usize,
    pub head_stride: usize,
    /// In a stored plane, also the size of one head of one token.
    pub token_stride: usize,
}

// SAFETY: the contract of `Pool::add_layer` holds for every thread.
unsafe impl Send for Plane {}
// SAFETY: as above.
unsafe impl Sync for Plane {}

impl Plane {
    /// The address of one head of a token. It is within the pages if `slot` and `head` are.
    #[inline(always)]
    pub fn at(&self, slot: Slot, head: usize) -> *mut u8 {
        let token = slot.block * self.block_stride + slot.offset * self.token_stride;
        self.start.wrapping_add(token + head * self.head_stride)
    }
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub format: LayerFormat,
    /// K and V, which for a latent are the same.
    planes: [Plane; 2],
}

impl Layer {
    #[inline(always)]
    pub fn keys(&self) -> &Plane {
        &self.planes[0]
    }

    #[inline(always)]
    pub fn values(&self) -> &Plane {
        &self.planes[1]
    }

    /// K and V, or only K of a latent.
    #[inline(always)]
    pub fn stored(&self) -> &[Plane] {
        &self.planes[..if self.format.is_latent { 1 } else { 2 }]
    }

    pub fn token_bytes(&self) -> usize {
        self.format.heads * self.stored().iter().map(|plane| plane.token_stride).sum::<usize>()
    }
}

/// The pages of every layer, in memory that someone else owns.
#[derive(Debug)]
pub struct Pool {
    pub(crate) dtype: Dtype,
    pub(crate) num_blocks: usize,
    pub(crate) tokens_per_block: usize,
    pub(crate) window: Window,
    /// Whether the bits of a token's attention must not depend on the rest of the step.
    pub is_deterministic: bool,
    layers: Vec<Layer>,
}

impl Pool {
    /// A pool with no layers yet. All will have the same window.
    pub fn new(
        dtype: Dtype,
        num_blocks: usize,
        tokens_per_block: usize,
        window: Window,
    ) -> Result<Self> {
        require!(
            tokens_per_block.is_power_of_two() && tokens_per_block <= MAX_TOKENS_PER_BLOCK,
            "a block holds a power of two up to {MAX_TOKENS_PER_BLOCK} tokens, not {tokens_per_block}"
        );
        require!(
            num_blocks > 0 && i32::try_from(num_blocks).is_ok(),
            "a block table cannot index {num_blocks} blocks"
        );
        require!(window.size > 0, "a window must hold at least 1 token, not 0");
        Ok(Self {
            dtype,
            num_blocks,
            tokens_per_block,
            window,
            is_deterministic: false,
            layers: Vec::new(),
        })
    }

    /// Adds the next layer.
    ///
    /// # Safety
    /// The blocks must stay valid for reads and writes while the pool lives. No slot may be
    /// written, through the pool or otherwise, while another thread reads or writes it.
    pub unsafe fn add_layer(&mut self, format: LayerFormat, blocks: Blocks) -> Result<()> {
        format.check()?;
        let LayerFormat { heads, key_dim, value_dim, is_latent, fp8_scales } = format;
        let Blocks { start, count, width_bytes, stride_bytes } = blocks;
        let size = if fp8_scales.is_some() { 1 } else { self.dtype.size_bytes() };
        let (tokens, dims) =
            (self.tokens_per_block, key_dim + if is_latent { 0 } else { value_dim });
        let block_bytes = heads.saturating_mul(tokens * dims * size);
        require!(
            (count, width_bytes) == (self.num_blocks, block_bytes),
            "{} blocks of {block_bytes} bytes do not fill pages of {count} by {width_bytes} bytes",
            self.num_blocks
        );
        require!(
            count == 1 || stride_bytes >= width_bytes,
            "blocks of {width_bytes} bytes overlap, as they lie {stride_bytes} apart"
        );
        require!(
            (start.addr() | stride_bytes).is_multiple_of(size),
            "the pages are not aligned to their dtype"
        );
        let plane = |offset, dim| Plane {
            start: start.wrapping_add(offset),
            block_stride: stride_bytes,
            head_stride: tokens * dim * size,
            token_stride: dim * size,
        };
        let keys = plane(0, key_dim);
        let values = if is_latent { keys } else { plane(heads * keys.head_stride, value_dim) };
        self.layers.push(Layer { format, planes: [keys, values] });
        Ok(())
    }

    /// Copies single tokens in every layer, in order. A pair is a source and a destination.
    pub fn copy_slots(&self, pairs: &[[i64; 2]], threads: usize) -> Result<()> {
        let slots = |&[from, to]: &[i64; 2]| Ok((self.slot(from)?, self.slot(to)?));
        let pairs = pairs.iter().map(slots).collect::<Result<Vec<_>>>()?;
        self.for_each_layer(pairs.len(), threads, |layer| {
            for plane in layer.stored() {
                for head in 0..layer.format.heads {
                    for &(from, to) in &pairs {
                        // SAFETY: both slots and the head are in the pool.
                        unsafe {
                            plane.at(from, head).copy_to(plane.at(to, head), plane.token_stride)
                        };
                    }
                }
            }
        });
        Ok(())
    }

    /// Copies single tokens in every layer, in order. `starts` cuts the pairs into independent
    /// runs.
    pub fn move_slots(&self, pairs: &[[i64; 2]], starts: &[i64], threads: usize) -> Result<()> {
        let count = pairs.len() as i64;
        require!(
            starts.first() == Some(&0) && starts.is_sorted() && starts.last() == Some(&count),
            "run starts must go from 0 to the number of pairs, {count}, and never fall"
        );
        self.copy_slots(pairs, threads)
    }

    pub(crate) fn layer(&self, layer: usize) -> Result<&Layer> {
        let count = self.layers.len();
        require!(layer < count, "layer {layer} is out of range: there are {count}");
        Ok(&self.layers[layer])
    }

    pub(crate) fn slot(&self, slot: i64) -> Result<Slot> {
        let tokens = self.tokens_per_block;
        let slot = index("slot", slot, self.num_blocks.saturating_mul(tokens))?;
        Ok(Slot { block: slot / tokens, offset: slot % tokens })
    }

    fn for_each_layer(&self, tokens: usize, threads: usize, copy: impl Fn(&Layer) + Sync) {
        let bytes = tokens.saturating_mul(self.layers.iter().map(Layer::token_bytes).sum());
        let threads = threads_for_copy(bytes, threads);
        threads::for_each(threads, self.layers.len(), |(), layer| copy(&self.layers[layer]));
    }
}

pub(crate) fn threads_for_copy(bytes: usize, threads: usize) -> usize {
    if bytes < MIN_PARALLEL_BYTES { 1 } else { threads }
}
