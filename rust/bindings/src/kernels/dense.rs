//! Linear layers and decoder layers with packed weights.

use kvgrove_kernels::{
    Adapters, DecoderLayer, Factors, LayerWeights, Matrix, Norm, Rotation, Stage, Tensor, forward,
};
use numpy::prelude::*;
use numpy::{Element, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2};
use pyo3::prelude::*;

use super::dlpack::Exported;
use super::{CpuStep, filled, flat, invalid, isa_named, refused};
use crate::heap;

/// A layer's Q, K, V and attention result take about so many times the memory of its input.
const SCRATCH_PER_HIDDEN: usize = 8;

/// A weight as `[outputs, inputs]`, and a float32 bias.
type LinearArguments<'py> = (Exported<'py>, Option<Exported<'py>>);

/// A float32 weight, and epsilon.
type NormArguments<'py> = (Exported<'py>, f32);

/// The fields of `Factors`, in their order.
#[derive(FromPyObject)]
pub enum Stack<'py> {
    Lora(Exported<'py>, Exported<'py>, Vec<usize>),
    Dora(Exported<'py>, Exported<'py>, Vec<usize>, Exported<'py>, Option<Exported<'py>>),
}

/// A layer, its step and its rank there, and a stack for each of its linear layers, or for none.
type StageArguments<'py> =
    (Bound<'py, CpuDecoderLayer>, Bound<'py, CpuStep>, usize, Vec<Option<Stack<'py>>>);

#[pyclass(frozen, module = "kvgrove._native")]
pub struct CpuLinear(Matrix);

#[pymethods]
impl CpuLinear {
    #[new]
    fn new(py: Python, linear: LinearArguments, isa: &str, threads: usize) -> PyResult<Self> {
        matrix(py, &[linear], isa, threads).map(Self)
    }

    fn apply<'py>(&self, x: &Bound<'py, PyAny>, threads: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, x) = (x.py(), Exported::new(x)?);
        let x = x.matrix("the input")?;
        let shape = [x.shape()[0], 1, self.0.outputs()];
        filled(py, x.dtype(), shape, |out| self.0.apply(x, out, threads))
    }
}

#[pyclass(frozen, module = "kvgrove._native")]
pub struct CpuDecoderLayer(DecoderLayer);

#[pymethods]
impl CpuDecoderLayer {
    /// `linears` are Q, K, V, the output, the gate, up and down.
    #[new]
    fn new(
        py: Python,
        linears: [LinearArguments; 7],
        norms: [NormArguments; 2],
        head_norms: Option<[NormArguments; 2]>,
        head_dim: usize,
        isa: &str,
        threads: usize,
    ) -> PyResult<Self> {
        let weights = LayerWeights {
            attention_norm: norm(&norms[0])?,
            qkv: matrix(py, &linears[..3], isa, threads)?,
            head_norms: match &head_norms {
                Some([q, k]) => Some([norm(q)?, norm(k)?]),
                None => None,
            },
            output: matrix(py, &linears[3..4], isa, threads)?,
            mlp_norm: norm(&norms[1])?,
            gate_up: matrix(py, &linears[4..6], isa, threads)?,
            down: matrix(py, &linears[6..], isa, threads)?,
            head_dim,
        };
        DecoderLayer::new(weights).map(Self).map_err(refused)
    }
}

/// Takes `hidden` through some layers, in place.
#[pyfunction]
pub fn cpu_forward(
    stages: Vec<StageArguments>,
    mut hidden: PyReadwriteArray2<f32>,
    rotation: [PyReadonlyArray2<f32>; 2],
    members: Option<PyReadonlyArray1<i32>>,
    scale: f32,
    threads: usize,
) -> PyResult<()> {
    let (py, hidden) = (hidden.py(), flat_mut("hidden", &mut hidden)?);
    heap::require_room(size_of_val(hidden) * SCRATCH_PER_HIDDEN)?;
    let rotation =
        Rotation { cosines: flat("cosines", &rotation[0])?, sines: flat("sines", &rotation[1])? };
    // The indices are copied, so that no other thread can change one after it has been checked.
    let members = &members.as_ref().map_or(Ok(&[][..]), |array| flat("members", array))?.to_vec();
    let stacks = stages.iter().map(|(.., stacks)| stacks.iter().map(factors).collect());
    let stacks: Vec<Vec<_>> = stacks.collect::<PyResult<_>>()?;
    let stages = stages.iter().zip(&stacks).map(|((layer, step, rank, _), factors)| Stage {
        layer: &layer.get().0,
        adapters: Adapters { members, factors },
        step: &step.get().step,
        rank: *rank,
    });
    let stages: Vec<_> = stages.collect();
    py.detach(|| forward(&stages, hidden, rotation, scale, threads)).map_err(refused)
}

#[pyfunction]
pub fn cpu_normalize(
    mut rows: PyReadwriteArray2<f32>,
    norm: NormArguments,
    isa: &str,
) -> PyResult<()> {
    self::norm(&norm)?.normalize(flat_mut("rows", &mut rows)?, isa_named(isa)?).map_err(refused)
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

fn norm((weight, epsilon): &NormArguments) -> PyResult<Norm> {
    Ok(Norm { weight: weight.floats("a norm")?, epsilon: *epsilon })
}

fn factors<'a>(stack: &'a Option<Stack>) -> PyResult<Option<Factors<'a>>> {
    let (down, up, starts, scales, shifts) = match stack {
        None => return Ok(None),
        Some(Stack::Lora(down, up, starts)) => (down, up, starts, None, None),
        Some(Stack::Dora(down, up, starts, scales, shifts)) => {
            (down, up, starts, Some(scales), shifts.as_ref())
        }
    };
    Ok(Some(Factors {
        down: down.matrix("down")?,
        up: up.matrix("up")?,
        starts,
        scales: scales.map(|scales| scales.matrix("scales")).transpose()?,
        shifts: shifts.map(|shifts| shifts.matrix("shifts")).transpose()?,
    }))
}

fn flat_mut<'a, T: Element>(
    name: &str,
    array: &'a mut PyReadwriteArray2<T>,
) -> PyResult<&'a mut [T]> {
    let is_in_order = array.is_c_contiguous();
    let slice = array.as_slice_mut().ok().filter(|_| is_in_order);
    slice.ok_or_else(|| invalid(format!("{name} must be contiguous and aligned")))
}
