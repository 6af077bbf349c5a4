//! Linear layers with packed weights.

use std::sync::Arc;

use kvgrove_kernels::{Matrix, Tensor};
use pyo3::prelude::*;

use super::dlpack::Exported;
use super::{filled, isa_named, refused};
use crate::heap;

/// A weight as `[outputs, inputs]`, and a float32 bias.
type LinearArguments<'py> = (Exported<'py>, Option<Exported<'py>>);

#[pyclass(frozen, module = "kvgrove._native")]
pub struct CpuLinear(pub Arc<Matrix>);

#[pymethods]
impl CpuLinear {
    #[new]
    fn new(py: Python, linears: Vec<LinearArguments>, isa: &str, threads: usize) -> PyResult<Self> {
        matrix(py, &linears, isa, threads).map(Arc::new).map(Self)
    }

    fn apply<'py>(&self, x: &Bound<'py, PyAny>, threads: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, x) = (x.py(), Exported::new(x)?);
        let x = x.matrix("the input")?;
        let shape = [x.shape()[0], 1, self.0.outputs()];
        filled(py, x.dtype(), shape, |out| self.0.apply(x, out, threads))
    }
}

fn matrix(py: Python, linears: &[LinearArguments], isa: &str, threads: usize) -> PyResult<Matrix> {
    let biases =
        linears.iter().map(|(_, bias)| bias.as_ref().map(|bias| bias.floats("a bias")).transpose());
    let (isa, biases) = (isa_named(isa)?, biases.collect::<PyResult<Vec<_>>>()?);
    let mut layers = Vec::new();
    for ((weight, _), bias) in linears.iter().zip(&biases) {
        layers.push((weight.matrix("a weight")?, bias.as_deref()));
    }
    let bytes = |weight: &Tensor| weight.shape().iter().product::<usize>() * size_of::<f32>();
    heap::require_room(layers.iter().map(|(weight, _)| bytes(weight)).sum())?;
    py.detach(|| Matrix::new(&layers, isa, threads)).map_err(refused)
}
