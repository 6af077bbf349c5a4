//! Converting Python integers to Rust, and arrays and errors to Python.

use kvgrove_core::{Error, MAX_TOKEN, Matrix};
use numpy::ndarray::Array2;
use numpy::{Element, IntoPyArray, PyArray1, PyArray2, PyArrayMethods};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyOverflowError;
use pyo3::import_exception;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::{heap, small_ints};

import_exception!(kvgrove.errors, ArgumentTypeError);
import_exception!(kvgrove.errors, CacheFullError);
import_exception!(kvgrove.errors, InvalidArgumentError);
import_exception!(kvgrove.errors, KVGroveError);
import_exception!(kvgrove.errors, RequestTooLargeError);
import_exception!(kvgrove.errors, SequenceBusyError);
import_exception!(kvgrove.errors, SequenceClosedError);
import_exception!(kvgrove.errors, StaleStepError);

/// What a call may allocate for each token that it is given, with its copies and its blocks' ids.
pub const BYTES_PER_TOKEN: usize = 24;

/// `[n, 2]`.
pub type Pairs<'py> = Bound<'py, PyArray2<i64>>;

pub fn raise(error: Error) -> PyErr {
    let text = error.to_string();
    match error {
        Error::Full { .. } | Error::HostFull { .. } | Error::SlotsFull { .. } | Error::Asleep => {
            CacheFullError::new_err(text)
        }
        Error::TooLarge { .. } | Error::TooWide { .. } => RequestTooLargeError::new_err(text),
        Error::Busy | Error::OutOfOrder => SequenceBusyError::new_err(text),
        Error::Closed => SequenceClosedError::new_err(text),
        Error::StaleStep => StaleStepError::new_err(text),
        _ => InvalidArgumentError::new_err(text),
    }
}

/// Reads integers from 0 to 2^31 - 1 out of a list, or a contiguous int64 or int32 array.
pub fn naturals(values: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<u32>> {
    heap::require_room(values.len()?.saturating_mul(BYTES_PER_TOKEN))?;
    if let Ok(list) = values.cast::<PyList>() {
        from_list(list, name)
    } else if let Ok(array) = values.cast::<PyArray1<i64>>() {
        from_slice(array.try_readonly()?.as_slice()?, name)
    } else {
        from_slice(values.cast::<PyArray1<i32>>()?.try_readonly()?.as_slice()?, name)
    }
}

/// Like [`naturals`], for indices and counts.
pub fn sizes(values: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<usize>> {
    Ok(naturals(values, name)?.into_iter().map(|value| value as usize).collect())
}

#[pyfunction]
pub fn copy_tokens<'py>(tokens: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyArray1<i32>>> {
    let ids = naturals(tokens, "token ids")?;
    Ok(PyArray1::from_iter(tokens.py(), ids.into_iter().map(|id| id as i32)))
}

fn from_list(list: &Bound<'_, PyList>, name: &str) -> PyResult<Vec<u32>> {
    let mut values = vec![0; list.len()];
    let mut index = small_ints::read(list, 0, &mut values);
    // An item's `__index__` may change the list, so its length is read again each time.
    while index < values.len().min(list.len()) {
        values[index] = from_item(&list.get_item(index)?, name, index)?;
        index += 1;
        index += small_ints::read(list, index, &mut values[index..]);
    }
    values.truncate(index);
    Ok(values)
}

fn from_item(item: &Bound<'_, PyAny>, name: &str, index: usize) -> PyResult<u32> {
    match item.extract::<i64>() {
        Ok(value) if is_natural(value) => Ok(value as u32),
        Err(error) if !error.is_instance_of::<PyOverflowError>(item.py()) => {
            let kind = item.get_type().name()?;
            let text = format!("{name} must be integers, but item {index} is a {kind}");
            Err(ArgumentTypeError::new_err(text))
        }
        _ => Err(out_of_range(name, index, item)),
    }
}

fn from_slice<T: Copy + Into<i64>>(items: &[T], name: &str) -> PyResult<Vec<u32>> {
    let (values, bits) = narrow(items);
    if is_natural(bits) {
        return Ok(values);
    }
    let (index, value) = items
        .iter()
        .map(|&item| item.into())
        .enumerate()
        .find(|&(_, value)| !is_natural(value))
        .unwrap_or((0, bits));
    Err(out_of_range(name, index, value))
}

/// Returns the items' low 32 bits, and the union of all their bits.
fn narrow<T: Copy + Into<i64>>(items: &[T]) -> (Vec<u32>, i64) {
    // This pass has no branch, so the compiler turns it into vector code.
    #[inline(always)]
    fn portable<T: Copy + Into<i64>>(items: &[T]) -> (Vec<u32>, i64) {
        let (mut values, mut bits) = (Vec::with_capacity(items.len()), 0);
        for (value, &item) in values.spare_capacity_mut().iter_mut().zip(items) {
            bits |= item.into();
            value.write(item.into() as u32);
        }
        // SAFETY: the capacity is at least the number of items, so the loop has written so many.
        unsafe { values.set_len(items.len()) };
        (values, bits)
    }

    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T: Copy + Into<i64>>(items: &[T]) -> (Vec<u32>, i64) {
            portable(items)
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(items) };
    }
    portable(items)
}

fn is_natural(value: i64) -> bool {
    (0..=i64::from(MAX_TOKEN)).contains(&value)
}

fn out_of_range(name: &str, index: usize, value: impl std::fmt::Display) -> PyErr {
    let text = format!("{name} must be from 0 to {MAX_TOKEN}, but item {index} is {value}");
    InvalidArgumentError::new_err(text)
}

pub fn bytes_of(buffer: &PyBuffer<u8>) -> PyResult<&[u8]> {
    if !buffer.is_c_contiguous() {
        return Err(InvalidArgumentError::new_err("a record must be contiguous bytes"));
    }
    if buffer.len_bytes() == 0 {
        return Ok(&[]);
    }
    // SAFETY: the buffer is contiguous, and its owner keeps it in place while it is exported.
    Ok(unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast(), buffer.len_bytes()) })
}

pub fn matrix(py: Python<'_>, matrix: Matrix) -> Bound<'_, PyArray2<i32>> {
    two_dimensional(py, matrix.entries, matrix.columns)
}

/// Source and destination of copies as an int64 `[n, 2]` array, or `None` if there are none.
pub fn copies<T: Into<u64>>(py: Python<'_>, pairs: Vec<[T; 2]>) -> Option<Pairs<'_>> {
    let entries: Vec<_> = pairs.into_iter().flatten().map(|id| id.into() as i64).collect();
    (!entries.is_empty()).then(|| two_dimensional(py, entries, 2))
}

pub fn two_dimensional<T: Element>(
    py: Python<'_>,
    entries: Vec<T>,
    columns: usize,
) -> Bound<'_, PyArray2<T>> {
    let array = Array2::from_shape_vec((entries.len() / columns, columns), entries);
    array.expect("the entries are whole rows").into_pyarray(py)
}
