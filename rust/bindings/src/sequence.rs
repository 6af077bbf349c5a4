//! A sequence, which is closed when its handle is dropped.

use kvgrove_core::{Cache, Sequence, SequenceId};
use numpy::PyArray2;
use pyo3::prelude::*;

use crate::convert;
use crate::shared::Shared;

#[pyclass(frozen, module = "kvgrove._native")]
pub struct SequenceHandle {
    pub cache: Shared,
    pub id: SequenceId,
    #[pyo3(get)]
    cached_tokens: usize,
}

impl SequenceHandle {
    pub fn new(
        py: Python<'_>,
        shared: &Shared,
        open: impl FnOnce(&mut Cache) -> kvgrove_core::Result<SequenceId> + Send,
    ) -> PyResult<Self> {
        let (id, cached_tokens) = shared.with(py, |cache| {
            let id = open(cache)?;
            Ok((id, cache.sequence(id)?.cached_tokens()))
        })?;
        Ok(Self { cache: shared.clone(), id, cached_tokens })
    }

    fn read(&self, py: Python<'_>, field: fn(&Sequence) -> usize) -> PyResult<usize> {
        self.cache.with(py, |cache| cache.sequence(self.id).map(field))
    }
}

#[pymethods]
impl SequenceHandle {
    fn known_tokens(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, Sequence::known_tokens)
    }

    fn computed_tokens(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, Sequence::computed_tokens)
    }

    fn width(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, Sequence::width)
    }

    fn block_ids(&self, py: Python<'_>, group: usize) -> PyResult<Vec<u32>> {
        self.cache.with(py, |cache| cache.block_ids(self.id, group))
    }

    fn append(&self, tokens: &Bound<'_, PyAny>) -> PyResult<()> {
        let ids = convert::naturals(tokens, "token ids")?;
        self.cache.with(tokens.py(), |cache| cache.append(self.id, &ids))
    }

    fn rewind(&self, py: Python<'_>, count: usize) -> PyResult<()> {
        self.cache.with(py, |cache| cache.rewind(self.id, count))
    }

    fn fork(&self, py: Python<'_>) -> PyResult<Self> {
        Self::new(py, &self.cache, |cache| cache.fork(self.id))
    }

    fn begin_gather<'py>(
        &self,
        py: Python<'py>,
        beam: usize,
    ) -> PyResult<Option<Bound<'py, PyArray2<i64>>>> {
        let copies = self.cache.with(py, |cache| cache.begin_gather(self.id, beam))?;
        Ok(convert::copies(py, copies))
    }

    fn end_gather(&self, py: Python<'_>, copied: bool) -> PyResult<()> {
        self.cache.try_let_go(py, |cache| cache.end_gather(self.id, copied))
    }

    fn close(&self) {
        self.cache.let_go(|cache| cache.close(self.id));
    }
}

impl Drop for SequenceHandle {
    fn drop(&mut self) {
        self.close();
    }
}
