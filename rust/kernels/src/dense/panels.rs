//! The layout of packed weights, and the conversions to it and from it.
//!
//! The outputs are cut into *panels* two vectors wide, and each output's weights into *words*: what
//! one lane multiplies at once. A panel is `[word, output]`, and the panels follow each other. So
//! a small batch reads all the weights once, front to back.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::bf16;

use super::int8_product::GROUP;
use super::multipliers::RUN;
use super::rounding::{round_to_int8, round_up_to_bf16, scale_of};
use crate::element::Dtype;
use crate::simd::{CACHE_LINE_BYTES, Isa, Kernel, Simd};
use crate::tensor::Tensor;
use crate::threads;

/// What is added to an 8-bit weight, as VNNI multiplies unsigned bytes with signed ones.
pub(super) const INT8_OFFSET: u8 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// A word is one weight.
    Float32,
    /// A word is one weight.
    Float16,
    /// A word is two weights.
    BFloat16,
    /// A word is four weights, each plus [`INT8_OFFSET`].
    Int8,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Line(
    #[expect(dead_code, reason = "read through pointers")] [u8; CACHE_LINE_BYTES],
);

const EMPTY: Line = Line([0; CACHE_LINE_BYTES]);

pub(super) struct Panels {
    lines: Vec<Line>,
    pub format: Format,
    /// The outputs of a panel.
    pub width: usize,
    pub inputs: usize,
    /// For each output, padded to whole panels.
    pub bias: Vec<f32>,
    /// The factors of 8-bit weights, as `[panel, group, lane, vector]`.
    scales: Vec<bf16>,
}

impl Panels {
    pub fn new(format: Format, width: usize, inputs: usize, outputs: usize) -> Self {
        let bias = vec![0.0; outputs.next_multiple_of(width)];
        let mut new = Self { lines: vec![], format, width, inputs, scales: vec![], bias };
        new.scales = vec![bf16::ZERO; new.bias.len() * new.groups()];
        new.lines = vec![EMPTY; new.bias.len() * new.row_bytes() / CACHE_LINE_BYTES];
        new
    }

    /// The same weights, from a narrower float.
    pub fn in_float32(&self, isa: Isa, threads: usize) -> Self {
        let (outputs, inputs) = (self.bias.len(), self.inputs);
        let mut wide = vec![0.0_f32; outputs * inputs];
        self.read(0, Dtype::Float32, bytes_mut(&mut wide), isa, threads);
        let (shape, strides) = ([outputs, 1, inputs], [inputs as isize, 0, 1]);
        // SAFETY: `wide` has this shape.
        let weight = unsafe { Tensor::new(wide.as_ptr().cast(), Dtype::Float32, shape, strides) };
        let mut new = Self::new(Format::Float32, self.width, inputs, outputs);
        new.write(0, weight, isa, threads);
        Self { bias: self.bias.clone(), ..new }
    }

    pub fn panel_bytes(&self) -> usize {
        self.width * self.row_bytes()
    }

    pub fn panel(&self, index: usize) -> &[Line] {
        let lines = self.panel_bytes() / CACHE_LINE_BYTES;
        &self.lines[index * lines..][..lines]
    }

    /// The scales of the panel that begins with this output.
    pub fn scales(&self, first: usize) -> &[bf16] {
        &self.scales[first * self.groups()..][..self.width * self.groups()]
    }

    /// Stores `[outputs, 1, inputs]` from the output `first` on. A float format must hold them.
    pub fn write(&mut self, first: usize, weight: Tensor, isa: Isa, threads: usize) {
        let (format, width, row_bytes) = (self.format, self.width, self.row_bytes());
        let (end, lines) = (first + weight.shape()[0], self.panel_bytes() / CACHE_LINE_BYTES);
        assert!(end <= self.bias.len() && weight.shape()[1..] == [1, self.inputs]);
        let groups = self.groups();
        let panels = self.lines.chunks_mut(lines);
        let panels = panels.zip(self.scales.chunks_mut(width * groups)).enumerate();
        let panels = panels.take(end.div_ceil(width)).skip(first / width);
        threads::for_each_item(threads, panels, |(index, (panel, scales))| {
            let outputs = first.max(index * width)..end.min((index + 1) * width);
            let (column, mut rows) = (outputs.start % width, Rows::new(outputs.len(), row_bytes));
            for (output, row) in outputs.zip(rows.iter_mut()) {
                let scales = &mut scales[scale_index(output, width)..];
                isa.run(Encode { weight, output: output - first, format, row, scales, width });
            }
            match format {
                Format::Float16 => rows.scatter::<u16>(panel, width, column),
                _ => rows.scatter::<u32>(panel, width, column),
            }
        });
    }

    /// Fills `out`, which is aligned, with the weights of outputs from `first` on.
    pub fn read(&self, first: usize, dtype: Dtype, out: &mut [u8], isa: Isa, threads: usize) {
        let (format, width, out_bytes) =
            (self.format, self.width, self.inputs * dtype.size_bytes());
        let (head, rest) = out.split_at_mut(out.len().min((width - first % width) * out_bytes));
        let pieces: Vec<_> = [head].into_iter().chain(rest.chunks_mut(width * out_bytes)).collect();
        let panels = (first / width..first / width + pieces.len()).zip(pieces);
        threads::for_each_item(threads, panels, |(index, out)| {
            let start = first.max(index * width);
            let mut rows = Rows::new(out.len() / out_bytes, self.row_bytes());
            match format {
                Format::Float16 => rows.gather::<u16>(self.panel(index), width, start % width),
                _ => rows.gather::<u32>(self.panel(index), width, start % width),
            }
            let rows = rows.iter_mut().zip(start..);
            for ((row, output), out) in rows.zip(out.chunks_exact_mut(out_bytes)) {
                let scales = &self.scales(index * width)[scale_index(output, width)..];
                isa.run(Decode { row, format, scales, width, dtype, out });
            }
        });
    }

    /// The scales of one output. Floats have one, which is not used.
    fn groups(&self) -> usize {
        if self.format == Format::Int8 { self.inputs.div_ceil(GROUP) } else { 1 }
    }

    /// The size of one output's weights, with their padding.
    fn row_bytes(&self) -> usize {
        match self.format {
            Format::Float32 => 4 * self.inputs.next_multiple_of(RUN),
            Format::Float16 | Format::BFloat16 => 2 * self.inputs.next_multiple_of(RUN),
            Format::Int8 => self.inputs.next_multiple_of(CACHE_LINE_BYTES),
        }
    }
}

/// The place of an output's scale among those of its panel for one group.
fn scale_index(output: usize, width: usize) -> usize {
    output % (width / 2) * 2 + output % width / (width / 2)
}

/// Numbers, and arrays of them, for which any bytes are a value.
trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for f32 {}
impl Plain for Line {}

fn words<W: Plain>(lines: &[Line]) -> &[W] {
    // SAFETY: any bytes are a word, and a line is aligned for it.
    unsafe { from_raw_parts(lines.as_ptr().cast(), size_of_val(lines) / size_of::<W>()) }
}

fn words_mut<W: Plain>(lines: &mut [Line]) -> &mut [W] {
    // SAFETY: as above, and any bytes are a line.
    unsafe { from_raw_parts_mut(lines.as_mut_ptr().cast(), size_of_val(lines) / size_of::<W>()) }
}

fn bytes_mut(items: &mut [impl Plain]) -> &mut [u8] {
    // SAFETY: any bytes are an item.
    unsafe { from_raw_parts_mut(items.as_mut_ptr().cast(), size_of_val(items)) }
}

/// Some outputs of a panel as `[output, word]`.
struct Rows {
    lines: Vec<Line>,
    count: usize,
    /// The lines of a row. They are odd, so that a column does not fall in one set of the cache.
    stride: usize,
}

impl Rows {
    fn new(count: usize, row_bytes: usize) -> Self {
        let stride = (row_bytes / CACHE_LINE_BYTES) | 1;
        Self { lines: vec![EMPTY; count * stride], count, stride }
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut [Line]> {
        self.lines.chunks_exact_mut(self.stride)
    }

    /// Transposes a line of each row at a time, which keeps both sides in the first-level cache.
    fn scatter<W: Plain>(&self, panel: &mut [Line], width: usize, column: usize) {
        for (line, tile) in panel.chunks_exact_mut(width).enumerate() {
            let tile = words_mut::<W>(tile);
            for row in 0..self.count {
                let from = words::<W>(&self.lines[row * self.stride + line..][..1]);
                let to = &mut tile[column + row..][..=(from.len() - 1) * width];
                (0..from.len()).for_each(|word| to[word * width] = from[word]);
            }
        }
    }

    fn gather<W: Plain>(&mut self, panel: &[Line], width: usize, column: usize) {
        for (line, tile) in panel.chunks_exact(width).enumerate() {
            let tile = words::<W>(tile);
            for row in 0..self.count {
                let to = words_mut::<W>(&mut self.lines[row * self.stride + line..][..1]);
                let from = &tile[column + row..][..=(to.len() - 1) * width];
                (0..to.len()).for_each(|word| to[word] = from[word * width]);
            }
        }
    }
}

/// Converts the weights of one output. `weight` must have that output, and `row` room for it.
struct Encode<'a> {
    weight: Tensor<'a>,
    output: usize,
    format: Format,
    row: &'a mut [Line],
    /// The output's own are `width` apart.
    scales: &'a mut [bf16],
    width: usize,
}

impl Kernel for Encode<'_> {
    fn run<S: Simd>(self, simd: S) {
        let Self { weight, output, format, row, scales, width } = self;
        if is_verbatim(format, weight.dtype()) {
            // SAFETY: see the type.
            return unsafe { weight.copy_head(output, 0, row.as_mut_ptr().cast()) };
        }
        let mut wide = vec![0.0; weight.shape()[2]];
        simd.enable(
            #[inline(always)]
            || {
                // SAFETY: see the type.
                unsafe { weight.widen_head(simd, output, 0, &mut wide) };
                if format == Format::Int8 {
                    let groups = words_mut::<u8>(row).chunks_mut(GROUP).zip(wide.chunks(GROUP));
                    for ((to, from), scale) in groups.zip(scales.iter_mut().step_by(width)) {
                        *scale = round_up_to_bf16(scale_of(from));
                        let inverse = scale.to_f32().recip();
                        for (to, &from) in to.iter_mut().zip(from) {
                            *to = INT8_OFFSET.wrapping_add_signed(round_to_int8(from * inverse));
                        }
                    }
                } else {
                    for (to, from) in words_mut::<u16>(row).iter_mut().zip(&wide) {
                        *to = (from.to_bits() >> 16) as u16;
                    }
                }
            },
        );
    }
}

/// Converts a row into `out`, which is aligned.
struct Decode<'a> {
    row: &'a [Line],
    format: Format,
    scales: &'a [bf16],
    width: usize,
    dtype: Dtype,
    out: &'a mut [u8],
}

impl Kernel for Decode<'_> {
    fn run<S: Simd>(self, simd: S) {
        let Self { row, format, scales, width, dtype, out } = self;
        if is_verbatim(format, dtype) {
            return out.copy_from_slice(&words(row)[..out.len()]);
        }
        let mut wide = vec![0.0; out.len() / dtype.size_bytes()];
        simd.enable(
            #[inline(always)]
            || {
                if format == Format::Int8 {
                    let groups = wide.chunks_mut(GROUP).zip(words::<u8>(row).chunks(GROUP));
                    for ((to, from), scale) in groups.zip(scales.iter().step_by(width)) {
                        let scale = scale.to_f32();
                        for (to, &from) in to.iter_mut().zip(from) {
                            *to = f32::from(from.wrapping_sub(INT8_OFFSET) as i8) * scale;
                        }
                    }
                } else {
                    for (to, &from) in wide.iter_mut().zip(words::<u16>(row)) {
                        *to = f32::from_bits(u32::from(from) << 16);
                    }
                }
                // SAFETY: `out` has so many aligned elements.
                unsafe { dtype.narrow(&wide, out.as_mut_ptr()) };
            },
        );
    }
}

fn is_verbatim(format: Format, dtype: Dtype) -> bool {
    matches!(
        (format, dtype),
        (Format::Float32, Dtype::Float32)
            | (Format::Float16, Dtype::Float16)
            | (Format::BFloat16, Dtype::BFloat16)
    )
}
