//! A linear layer whose weights are laid out once, in the order in which a product reads them.
//!
//! A matrix can be the only copy of its weights: they can be read back, and replaced in place.

use std::ops::Range;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::panels::{Format, Panels};
use super::product::{Output, Product};
use super::rows::widened;
use super::{float_product, for_each_block, int8_product};
use crate::element::Dtype;
use crate::error::{Result, require};
use crate::simd::Isa;
use crate::tensor::Tensor;

/// An `[outputs, 1, inputs]` weight, and its bias if it has one.
pub type Linear<'a> = (Tensor<'a>, Option<&'a [f32]>);

/// One or more linear layers that take the same input, with their outputs side by side.
pub struct Matrix {
    panels: RwLock<Panels>,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// The outputs of each of the layers.
    pub(super) parts: Vec<Range<usize>>,
    pub(super) dtype: Dtype,
    pub(super) isa: Isa,
}

impl Matrix {
    /// Copies the layers, and loses no bit of them.
    ///
    /// Most checkpoints are in bf16, and run in `f32` where the processor has nothing better.
    /// Weights that bf16 holds exactly are kept in bf16, which halves what a product reads.
    pub fn new(layers: &[Linear], isa: Isa, threads: usize) -> Result<Self> {
        let format = match layers.first().map(|(weight, _)| weight.dtype()) {
            Some(Dtype::Float16) => Format::Float16,
            _ if layers.iter().all(|(weight, _)| fits_bf16(*weight, isa)) => Format::BFloat16,
            _ => Format::Float32,
        };
        Self::in_format(layers, format, float_product::panel_width(isa), isa, threads)
    }

    /// Rounds the layers' weights to 8 bits, with a scale for each output and group of inputs.
    pub fn int8(layers: &[Linear], isa: Isa, threads: usize) -> Result<Self> {
        Self::in_format(layers, Format::Int8, int8_product::panel_width(isa), isa, threads)
    }

    fn in_format(
        layers: &[Linear],
        format: Format,
        width: usize,
        isa: Isa,
        threads: usize,
    ) -> Result<Self> {
        require!(!layers.is_empty(), "a matrix needs a layer");
        let (dtype, [.., inputs]) = (layers[0].0.dtype(), layers[0].0.shape());
        let (mut parts, mut outputs) = (Vec::new(), 0);
        for (weight, _) in layers {
            let [count, ..] = weight.shape();
            weight.expect("a weight", dtype, [count, 1, inputs])?;
            require!(count > 0 && inputs > 0, "a weight is empty");
            parts.push(outputs..outputs + count);
            outputs += count;
        }
        let mut panels = Panels::new(format, width, inputs, outputs);
        for ((weight, _), part) in layers.iter().zip(&parts) {
            panels.write(part.start, *weight, isa, threads);
        }
        let matrix = Self { panels: RwLock::new(panels), inputs, outputs, parts, dtype, isa };
        for (part, (_, bias)) in layers.iter().enumerate() {
            bias.map_or(Ok(()), |bias| matrix.set_bias(part, bias))?;
        }
        Ok(matrix)
    }

    /// The width of an input.
    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// The width of a result.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The dtype of the weights as they were given, of the inputs and of the results.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The outputs of one of the layers.
    pub fn part(&self, part: usize) -> Result<Range<usize>> {
        require!(part < self.parts.len(), "the matrix has no part {part}");
        Ok(self.parts[part].clone())
    }

    /// Replaces the weight of one of the layers.
    pub fn set_weight(&self, part: usize, weight: Tensor, threads: usize) -> Result<()> {
        let outputs = self.part(part)?;
        weight.expect("the weight", self.dtype, [outputs.len(), 1, self.inputs])?;
        let mut panels = self.panels_mut();
        if panels.format == Format::BFloat16 && !fits_bf16(weight, self.isa) {
            *panels = panels.in_float32(self.isa, threads);
        }
        panels.write(outputs.start, weight, self.isa, threads);
        Ok(())
    }

    /// Replaces the bias of one of the layers.
    pub fn set_bias(&self, part: usize, bias: &[f32]) -> Result<()> {
        let outputs = self.part(part)?;
        require!(bias.len() == outputs.len(), "a bias does not fit its weight");
        self.panels_mut().bias[outputs].copy_from_slice(bias);
        Ok(())
    }

    /// Fills `out` with the `[outputs, inputs]` weight of one of the layers.
    pub fn read_weight(&self, part: usize, out: &mut [u8], threads: usize) -> Result<()> {
        let outputs = self.part(part)?;
        self.dtype.require_room(out, [outputs.len(), 1, self.inputs])?;
        self.panels().read(outputs.start, self.dtype, out, self.isa, threads);
        Ok(())
    }

    /// Fills `out` with some rows of that weight, as an embedding that is tied to it does.
    pub fn read_rows(&self, part: usize, rows: &[usize], out: &mut [u8]) -> Result<()> {
        let (outputs, panels) = (self.part(part)?, self.panels());
        self.dtype.require_room(out, [rows.len(), 1, self.inputs])?;
        for (row, out) in rows.iter().zip(out.chunks_mut(self.inputs * self.dtype.size_bytes())) {
            require!(*row < outputs.len(), "a weight of {} rows has no row {row}", outputs.len());
            panels.read(outputs.start + row, self.dtype, out, self.isa, 1);
        }
        Ok(())
    }

    /// Fills `out` with one layer's `[rows, outputs]` result for `[rows, 1, inputs]`.
    pub fn apply(&self, part: usize, x: Tensor, out: &mut [u8], threads: usize) -> Result<()> {
        let ([rows, ..], outputs) = (x.shape(), self.part(part)?);
        x.expect("the input", self.dtype, [rows, 1, self.inputs])?;
        self.dtype.require_room(out, [rows, 1, outputs.len()])?;
        let row_bytes = outputs.len() * self.dtype.size_bytes();
        for_each_block(out, row_bytes, threads, |first, out, threads| {
            let x = widened(self.isa, x, first..first + out.len() / row_bytes);
            let columns = outputs.clone();
            self.run(&x, Output { start: out.as_mut_ptr(), dtype: self.dtype, columns }, threads);
        });
        Ok(())
    }

    /// The result for a block of rows.
    pub(super) fn multiply(&self, x: &[f32], threads: usize) -> Vec<f32> {
        let len = x.len() / self.inputs * self.outputs;
        let mut y = Vec::<f32>::with_capacity(len);
        let (start, columns) = (y.as_mut_ptr().cast(), 0..self.outputs);
        self.run(x, Output { start, dtype: Dtype::Float32, columns }, threads);
        // SAFETY: the product has written every output of every row.
        unsafe { y.set_len(len) };
        y
    }

    fn run(&self, x: &[f32], out: Output, threads: usize) {
        let panels = &*self.panels();
        let product = Product { panels, x, rows: x.len() / self.inputs, out, threads };
        match panels.format {
            Format::Int8 => int8_product::run(product, self.isa),
            _ => float_product::run(product, self.dtype, self.isa),
        }
    }

    fn panels(&self) -> RwLockReadGuard<'_, Panels> {
        self.panels.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn panels_mut(&self) -> RwLockWriteGuard<'_, Panels> {
        self.panels.write().unwrap_or_else(PoisonError::into_inner)
    }
}

fn fits_bf16(weight: Tensor, isa: Isa) -> bool {
    let mut rows = (0..weight.shape()[0]).map(|row| widened(isa, weight, row..row + 1));
    let fits = |row: Vec<f32>| row.iter().fold(0, |bits, each| bits | each.to_bits()) as u16 == 0;
    weight.dtype() == Dtype::BFloat16 || (weight.shape()[2] > 0 && rows.all(fits))
}
