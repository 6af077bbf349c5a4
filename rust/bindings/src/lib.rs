//! `kvgrove._native`: a thin binding that converts arguments and errors, and decides nothing.

use pyo3::prelude::*;

mod kernels;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    kernels::register(module)?;

    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
