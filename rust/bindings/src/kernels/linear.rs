//! Linear layers with packed weights.

use std::sync::Arc;

use kvgrove_kernels::{Linear, Matrix};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use super::dlpack::Exported;
use super::{filled, flat, isa_named, refused};
use crate::heap;

/// A weight as `[outputs, inputs]`, and a float32 bias.
type LinearArguments<'py> = (Exported<'py>, Option<Exported<'py>>);

#[pyclass(frozen, module = "kvgrove._native")]
pub struct CpuLinear(pub Arc<Matrix>);

#[pymethods]
impl CpuLinear {
    #[new]
    #[pyo3(signature = (linears, isa, threads, is_int8 = false))]
    fn new(
        py: Python,
        linears: Vec<LinearArguments>,
        isa: &str,
        threads: usize,
        is_int8: bool,
    ) -> PyResult<Self> {
        let floats = |bias: &Exported| bias.floats("a bias");
        let biases = linears.iter().map(|(_, bias)| bias.as_ref().map(floats).transpose());
        let (isa, biases) = (isa_named(isa)?, biases.collect::<PyResult<Vec<_>>>()?);
        let mut layers = Vec::new();
        for ((weight, _), bias) in linears.iter().zip(&biases) {
            layers.push((weight.matrix("a weight")?, bias.as_deref()));
        }
        let elements = |(weight, _): &Linear| weight.shape().iter().product::<usize>();
        heap::require_room(layers.iter().map(elements).sum::<usize>() * size_of::<f32>())?;
        let pack = if is_int8 { Matrix::int8 } else { Matrix::new };
        Ok(Self(Arc::new(py.detach(|| pack(&layers, isa, threads)).map_err(refused)?)))
    }

    fn apply<'py>(
        &self,
        part: usize,
        x: &Bound<'py, PyAny>,
        threads: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, x) = (x.py(), Exported::new(x)?);
        let x = x.matrix("the input")?;
        let shape = [x.shape()[0], 1, self.0.part(part).map_err(refused)?.len()];
        filled(py, x.dtype(), shape, |out| self.0.apply(part, x, out, threads))
    }

    fn set_weight(
        &self,
        py: Python,
        part: usize,
        weight: Exported,
        threads: usize,
    ) -> PyResult<()> {
        // Weights that were kept in bf16 may have to be widened, through a copy.
        heap::require_room(2 * self.0.outputs() * self.0.inputs() * size_of::<f32>())?;
        let weight = weight.matrix("the weight")?;
        py.detach(|| self.0.set_weight(part, weight, threads)).map_err(refused)
    }

    fn set_bias(&self, py: Python, part: usize, bias: Exported) -> PyResult<()> {
        let bias = bias.floats("the bias")?;
        py.detach(|| self.0.set_bias(part, &bias)).map_err(refused)
    }

    fn weight<'py>(
        &self,
        py: Python<'py>,
        part: usize,
        threads: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let shape = [self.0.part(part).map_err(refused)?.len(), 1, self.0.inputs()];
        filled(py, self.0.dtype(), shape, |out| self.0.read_weight(part, out, threads))
    }

    fn rows<'py>(
        &self,
        part: usize,
        rows: PyReadonlyArray1<'py, i64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let indices: Vec<_> = flat("rows", &rows)?.iter().map(|&row| row as usize).collect();
        let shape = [indices.len(), 1, self.0.inputs()];
        filled(rows.py(), self.0.dtype(), shape, |out| self.0.read_rows(part, &indices, out))
    }
}
