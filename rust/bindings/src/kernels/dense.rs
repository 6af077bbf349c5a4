//! Decoder layers with packed weights.

use kvgrove_kernels::{
    Adapters, DecoderLayer, Factors, LayerWeights, Norm, Rotation, Stage, forward,
};
use numpy::prelude::*;
use numpy::{Element, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2};
use pyo3::prelude::*;

use super::dlpack::Exported;
use super::linear::CpuLinear;
use super::{CpuStep, flat, invalid, isa_named, refused};
use crate::heap;

/// A layer's Q, K, V and attention result take about so many times the memory of its input.
const SCRATCH_PER_HIDDEN: usize = 8;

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
pub struct CpuDecoderLayer(DecoderLayer);

#[pymethods]
impl CpuDecoderLayer {
    /// `linears` are Q with K and V, the output, the gate with up, and down.
    #[new]
    fn new(
        linears: [PyRef<CpuLinear>; 4],
        norms: [NormArguments; 2],
        head_norms: Option<[NormArguments; 2]>,
        head_dim: usize,
    ) -> PyResult<Self> {
        let [qkv, output, gate_up, down] = linears.map(|linear| linear.0.clone());
        let weights = LayerWeights {
            attention_norm: norm(&norms[0])?,
            qkv,
            head_norms: match &head_norms {
                Some([q, k]) => Some([norm(q)?, norm(k)?]),
                None => None,
            },
            output,
            mlp_norm: norm(&norms[1])?,
            gate_up,
            down,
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
