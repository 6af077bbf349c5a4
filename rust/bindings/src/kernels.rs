//! The CPU kernels.

mod dense;
mod dlpack;
mod layer;
mod linear;
mod mover;

use std::slice;
use std::sync::Arc;

use kvgrove_kernels::{
    Blocks, Dtype, Indirection, InvalidArgument, Isa, LayerFormat, Pool, Rows, Scoring, Step,
    Table, Trees, Window,
};
use numpy::ndarray::Dimension;
use numpy::prelude::*;
use numpy::{
    Element, PyArray1, PyArray2, PyArray3, PyReadonlyArray, PyReadonlyArray1, PyReadonlyArray2,
};
use pyo3::prelude::*;

use dense::{cpu_forward, cpu_normalize, cpu_softcap};
use dlpack::Exported;
use layer::CpuDecoderLayer;
use linear::CpuLinear;
use mover::CpuPlanes;

pyo3::import_exception!(kvgrove.errors, InvalidArgumentError);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CpuDecoderLayer>()?;
    module.add_class::<CpuLinear>()?;
    module.add_class::<CpuPlanes>()?;
    module.add_class::<CpuPool>()?;
    module.add_class::<CpuStep>()?;
    module.add_function(wrap_pyfunction!(cpu_arithmetic, module)?)?;
    module.add_function(wrap_pyfunction!(cpu_forward, module)?)?;
    module.add_function(wrap_pyfunction!(cpu_normalize, module)?)?;
    module.add_function(wrap_pyfunction!(cpu_softcap, module)?)?;
    module.add_function(wrap_pyfunction!(cpu_isas, module)?)
}

#[pyfunction]
fn cpu_isas() -> Vec<&'static str> {
    Isa::available().map(Isa::name).collect()
}

#[pyfunction]
fn cpu_arithmetic(isa: &str) -> PyResult<String> {
    isa_named(isa).map(Isa::arithmetic)
}

#[pyclass(frozen, module = "kvgrove._native")]
struct CpuPool {
    pool: Arc<Pool>,
    isa: Isa,
    /// The arrays whose memory `pool` points into.
    _pages: Vec<Py<PyArray2<u8>>>,
}

/// A layer's bytes as `[blocks, bytes per block]`, its heads, its key dim and its value dim,
/// whether it is a latent, and its scales if it is FP8.
type LayerArguments<'py> = (Bound<'py, PyArray2<u8>>, usize, usize, usize, bool, Option<[f32; 2]>);

/// The starts, masks and positions of `Trees`.
type TreeArguments<'py> =
    (PyReadonlyArray1<'py, i32>, PyReadonlyArray1<'py, u64>, PyReadonlyArray1<'py, i32>);

#[pymethods]
impl CpuPool {
    #[new]
    fn new(
        layers: Vec<LayerArguments>,
        dtype: &str,
        tokens_per_block: usize,
        window: Option<(usize, usize, bool)>,
        isa: &str,
        is_deterministic: bool,
    ) -> PyResult<Self> {
        let dtype = match dtype {
            "torch.float32" => Dtype::Float32,
            "torch.bfloat16" => Dtype::BFloat16,
            "torch.float16" => Dtype::Float16,
            _ => return Err(invalid(format!("the CPU kernels do not take {dtype}"))),
        };
        let isa = isa_named(isa)?;
        let (first, ..) = layers.first().ok_or_else(|| invalid("a pool needs a layer"))?;
        let window = window.map_or(Window::UNBOUNDED, |(size, sink_tokens, is_chunked)| Window {
            size,
            sink_tokens,
            is_chunked,
        });
        let mut pool =
            Pool::new(dtype, first.shape()[0], tokens_per_block, window).map_err(refused)?;
        pool.is_deterministic = is_deterministic;
        let mut pages = Vec::new();
        for (bytes, heads, key_dim, value_dim, is_latent, fp8_scales) in layers {
            let format = LayerFormat { heads, key_dim, value_dim, is_latent, fp8_scales };
            // SAFETY: `_pages` holds the array, and every step holds this object. The cache gives
            // a slot to one writer at a time.
            unsafe { pool.add_layer(format, blocks(&bytes)?) }.map_err(refused)?;
            pages.push(bytes.unbind());
        }
        Ok(Self { pool: Arc::new(pool), isa, _pages: pages })
    }

    #[expect(clippy::too_many_arguments, reason = "one for each field of `Rows`")]
    fn plan(
        slf: Py<Self>,
        query_starts: PyReadonlyArray1<i32>,
        seq_lens: PyReadonlyArray1<i32>,
        block_table: PyReadonlyArray2<i32>,
        slots: PyReadonlyArray1<i64>,
        shared_prefixes: PyReadonlyArray2<i32>,
        indirection: Option<(PyReadonlyArray2<i32>, PyReadonlyArray1<i32>)>,
        trees: Option<TreeArguments>,
    ) -> PyResult<CpuStep> {
        let rows = Rows {
            query_starts: flat("query_starts", &query_starts)?,
            seq_lens: flat("seq_lens", &seq_lens)?,
            block_table: table("block_table", &block_table)?,
            slots: flat("slots", &slots)?,
            shared_prefixes: tuples("shared_prefixes", &shared_prefixes)?,
            indirection: match &indirection {
                Some((through, starts)) => Some(Indirection {
                    table: table("the indirection's table", through)?,
                    starts: flat("the indirection's starts", starts)?,
                }),
                None => None,
            },
            trees: match &trees {
                Some((starts, masks, positions)) => Some(Trees {
                    starts: flat("the trees' starts", starts)?,
                    masks: flat("the trees' masks", masks)?,
                    positions: flat("the trees' positions", positions)?,
                }),
                None => None,
            },
        };
        let step = Step::new(Arc::clone(&slf.get().pool), &rows).map_err(refused)?;
        Ok(CpuStep { step, pool: slf })
    }

    fn copy_slots(&self, py: Python, pairs: PyReadonlyArray2<i64>, threads: usize) -> PyResult<()> {
        let pairs = tuples("pairs", &pairs)?.to_vec();
        py.detach(|| self.pool.copy_slots(&pairs, threads)).map_err(refused)
    }

    fn move_slots(
        &self,
        py: Python,
        pairs: PyReadonlyArray2<i64>,
        starts: PyReadonlyArray1<i64>,
        threads: usize,
    ) -> PyResult<()> {
        let (pairs, starts) =
            (tuples("pairs", &pairs)?.to_vec(), flat("starts", &starts)?.to_vec());
        py.detach(|| self.pool.move_slots(&pairs, &starts, threads)).map_err(refused)
    }
}

#[pyclass(frozen, module = "kvgrove._native")]
struct CpuStep {
    step: Step,
    pool: Py<CpuPool>,
}

#[pymethods]
impl CpuStep {
    fn write(
        &self,
        py: Python,
        layer: i64,
        k: &Bound<PyAny>,
        v: Option<&Bound<PyAny>>,
        threads: usize,
    ) -> PyResult<()> {
        let (layer, k, v) =
            (layer_index(layer)?, Exported::new(k)?, v.map(Exported::new).transpose()?);
        let (k, v) = (k.view("k")?, v.as_ref().map(|v| v.view("v")).transpose()?);
        py.detach(|| self.step.write(layer, k, v, self.pool.get().isa, threads)).map_err(refused)
    }

    fn non_finite<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyArray1<bool>>> {
        let has_any = self.step.non_finite().any(|flag| flag);
        has_any.then(|| PyArray1::from_iter(py, self.step.non_finite()))
    }

    fn attend<'py>(
        &self,
        layer: i64,
        q: &Bound<'py, PyAny>,
        scale: f32,
        softcap: Option<f32>,
        sinks: Option<Exported>,
        threads: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, layer, q) = (q.py(), layer_index(layer)?, Exported::new(q)?);
        let sinks = sinks.map(|sinks| sinks.floats("sinks")).transpose()?;
        let sinks = sinks.as_deref();
        let (q, scoring, isa) =
            (q.view("q")?, Scoring { scale, softcap, sinks }, self.pool.get().isa);
        let shape = self.step.output_shape(layer, &q).map_err(refused)?;
        filled(py, q.dtype(), shape, |out| self.step.attend(layer, q, scoring, out, isa, threads))
    }
}

fn isa_named(name: &str) -> PyResult<Isa> {
    let found = Isa::available().find(|available| available.name() == name);
    found.ok_or_else(|| invalid(format!("this processor has {:?}, not {name:?}", cpu_isas())))
}

/// [`filled_array`], with integers as large as `dtype`.
fn filled(
    py: Python<'_>,
    dtype: Dtype,
    shape: [usize; 3],
    fill: impl Send + FnOnce(&mut [u8]) -> Result<(), InvalidArgument>,
) -> PyResult<Bound<'_, PyAny>> {
    match dtype {
        Dtype::Float32 => filled_array::<i32>(py, shape, fill),
        Dtype::BFloat16 | Dtype::Float16 => filled_array::<i16>(py, shape, fill),
    }
}

/// A new array of integers, whose bytes `fill` writes without the GIL.
fn filled_array<T: Element + Into<i64>>(
    py: Python<'_>,
    shape: [usize; 3],
    fill: impl Send + FnOnce(&mut [u8]) -> Result<(), InvalidArgument>,
) -> PyResult<Bound<'_, PyAny>> {
    crate::heap::require_room(shape.iter().product::<usize>() * size_of::<T>())?;
    let array = PyArray3::<T>::zeros(py, shape, false);
    // SAFETY: the array is contiguous, nothing else has it yet, and any bytes are an integer.
    let bytes =
        unsafe { slice::from_raw_parts_mut(array.data().cast(), array.len() * size_of::<T>()) };
    py.detach(|| fill(bytes)).map_err(refused)?;
    Ok(array.into_any())
}

fn blocks(pages: &Bound<PyArray2<u8>>) -> PyResult<Blocks> {
    let (count, width_bytes, strides) = (pages.shape()[0], pages.shape()[1], pages.strides());
    let is_contiguous = strides[1] == 1 || width_bytes <= 1;
    match usize::try_from(strides[0]) {
        Ok(stride_bytes) if is_contiguous && pages.try_readwrite().is_ok() => {
            Ok(Blocks { start: pages.data(), count, width_bytes, stride_bytes })
        }
        _ => Err(invalid("pages must be writeable, with contiguous blocks in ascending order")),
    }
}

fn invalid(message: impl Into<String>) -> PyErr {
    InvalidArgumentError::new_err(message.into())
}

fn refused(error: InvalidArgument) -> PyErr {
    invalid(error.to_string())
}

fn layer_index(layer: i64) -> PyResult<usize> {
    layer.try_into().map_err(|_| invalid(format!("layer {layer} is out of range")))
}

fn flat<'a, T: Element, D: Dimension>(
    name: &str,
    array: &'a PyReadonlyArray<T, D>,
) -> PyResult<&'a [T]> {
    let slice = array.as_slice().ok().filter(|_| array.is_c_contiguous());
    slice.ok_or_else(|| invalid(format!("{name} must be contiguous and aligned")))
}

fn table<'a>(name: &str, array: &'a PyReadonlyArray2<i32>) -> PyResult<Table<'a>> {
    Ok(Table { entries: flat(name, array)?, width: array.shape()[1] })
}

fn tuples<'a, T: Element, const N: usize>(
    name: &str,
    array: &'a PyReadonlyArray2<T>,
) -> PyResult<&'a [[T; N]]> {
    if array.shape()[1] != N {
        return Err(invalid(format!("{name} must be [n, {N}], not {:?}", array.shape())));
    }
    Ok(flat(name, array)?.as_chunks().0)
}
