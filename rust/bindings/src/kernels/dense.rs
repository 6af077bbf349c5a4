//! A pass through decoder layers.

use kvgrove_kernels::{Adapters, Angles, Context, ConvStates, Factors, Stage, forward, softcap};
use numpy::prelude::*;
use numpy::{Element, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2};
use pyo3::prelude::*;

use super::dlpack::Exported;
use super::layer::{CpuDecoderLayer, NormArguments};
use super::{CpuStep, flat, invalid, isa_named, refused};
use crate::heap;

/// A layer's Q, K, V and attention result take about so many times the memory of its input.
const SCRATCH_PER_HIDDEN: usize = 8;

/// The fields of `Factors`, in their order.
#[derive(FromPyObject)]
pub enum Stack<'py> {
    Lora(Exported<'py>, Exported<'py>, Vec<usize>),
    Dora(Exported<'py>, Exported<'py>, Vec<usize>, Exported<'py>, Option<Exported<'py>>),
}

/// A step and the layer's rank in its pool, or the old states and the bytes of the new ones.
#[derive(FromPyObject)]
pub enum ContextArguments<'py> {
    Pages(Bound<'py, CpuStep>, usize),
    States(Exported<'py>, PyReadwriteArray2<'py, u8>),
}

/// A layer, a stack for each of its linear layers or for none, and its experts' stacks by member.
type StageArguments<'py> =
    (Bound<'py, CpuDecoderLayer>, Vec<Option<Stack<'py>>>, Vec<[Option<Stack<'py>>; 3]>);

/// Takes `hidden` through some layers, in place.
#[pyfunction]
pub fn cpu_forward(
    layers: Vec<StageArguments>,
    mut contexts: Vec<ContextArguments>,
    mut hidden: PyReadwriteArray2<f32>,
    tables: Vec<[PyReadonlyArray2<f32>; 2]>,
    starts: Vec<usize>,
    members: Option<PyReadonlyArray1<i32>>,
    threads: usize,
) -> PyResult<()> {
    let (py, hidden) = (hidden.py(), flat_mut("hidden", &mut hidden)?);
    heap::require_room(size_of_val(hidden) * SCRATCH_PER_HIDDEN)?;
    if layers.len() != contexts.len() {
        return Err(invalid("each layer needs a context".to_owned()));
    }
    let tables = tables.iter().map(|[cosines, sines]| {
        Ok(Angles { cosines: flat("cosines", cosines)?, sines: flat("sines", sines)? })
    });
    let tables: Vec<_> = tables.collect::<PyResult<_>>()?;
    // The indices are copied, so that no other thread can change one after it has been checked.
    let members = &members.as_ref().map_or(Ok(&[][..]), |array| flat("members", array))?.to_vec();
    let mut stacks = Vec::new();
    for (_, linears, experts) in &layers {
        let linears: Vec<_> = linears.iter().map(factors).collect::<PyResult<_>>()?;
        let experts = experts.iter().map(|[a, b, c]| Ok([factors(a)?, factors(b)?, factors(c)?]));
        stacks.push((linears, experts.collect::<PyResult<Vec<_>>>()?));
    }
    let mut stages = Vec::new();
    for (((layer, ..), (factors, expert_factors)), context) in
        layers.iter().zip(&stacks).zip(&mut contexts)
    {
        let context = match context {
            ContextArguments::Pages(step, rank) => Context::Pages(&step.get().step, *rank),
            ContextArguments::States(old, new) => Context::States(ConvStates {
                starts: &starts,
                old: old.matrix("the state")?,
                new: flat_mut("the new state", new)?,
            }),
        };
        let adapters = Adapters { members, factors };
        stages.push(Stage { layer: &layer.get().0, adapters, expert_factors, context });
    }
    py.detach(|| forward(&mut stages, hidden, &tables, threads)).map_err(refused)
}

#[pyfunction]
pub fn cpu_softcap(mut rows: PyReadwriteArray2<f32>, cap: f32, isa: &str) -> PyResult<()> {
    let (py, isa, rows) = (rows.py(), isa_named(isa)?, flat_mut("rows", &mut rows)?);
    py.detach(|| softcap(rows, cap, isa));
    Ok(())
}

#[pyfunction]
pub fn cpu_normalize(
    mut rows: PyReadwriteArray2<f32>,
    norm: NormArguments,
    isa: &str,
) -> PyResult<()> {
    super::layer::norm(&norm)?
        .normalize(flat_mut("rows", &mut rows)?, isa_named(isa)?)
        .map_err(refused)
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
