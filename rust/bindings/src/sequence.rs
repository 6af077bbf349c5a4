//! A sequence, which is closed when its handle is dropped.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use kvgrove_core::{BlockId, Cache, Sequence, SequenceId};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::convert::{self, Pairs};
use crate::heap;
use crate::shared::Shared;
use crate::tiers::{self, PrefixHandle, StoreLookup, Transfer};

/// The transfer, the blocks to write the records to, the number of records, and the tokens that
/// hit.
type Supplied<'py> = (Transfer<'py>, Vec<BlockId>, usize, usize);

/// The base of `kvgrove.Sequence`, through which a batch's handles are read without running Python.
#[pyclass(frozen, subclass, module = "kvgrove._native")]
pub struct SequenceBase {
    #[pyo3(get)]
    pub handle: Py<SequenceHandle>,
}

#[pymethods]
impl SequenceBase {
    #[new]
    #[pyo3(signature = (handle, *_for_init))]
    fn new(handle: Py<SequenceHandle>, _for_init: &Bound<'_, PyTuple>) -> Self {
        Self { handle }
    }
}

#[pyclass(frozen, module = "kvgrove._native")]
pub struct SequenceHandle {
    pub cache: Shared,
    pub id: SequenceId,
    /// A copy of the count, so that it can be read after the sequence has closed.
    cached_tokens: AtomicUsize,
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
        Ok(Self { cache: shared.clone(), id, cached_tokens: cached_tokens.into() })
    }

    fn read(&self, py: Python<'_>, field: fn(&Sequence) -> usize) -> PyResult<usize> {
        self.cache.with(py, |cache| cache.sequence(self.id).map(field))
    }
}

#[pymethods]
impl SequenceHandle {
    fn cached_tokens(&self, py: Python<'_>) -> usize {
        let now = self.read(py, Sequence::cached_tokens);
        now.unwrap_or_else(|_| self.cached_tokens.load(Relaxed))
    }

    fn known_tokens(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, Sequence::known_tokens)
    }

    fn computed_tokens(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, Sequence::computed_tokens)
    }

    fn width(&self, py: Python<'_>) -> PyResult<usize> {
        self.read(py, Sequence::width)
    }

    fn next_snapshot(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        self.cache.with(py, |cache| cache.next_snapshot(self.id))
    }

    fn block_ids(&self, py: Python<'_>, group: usize, first: usize) -> PyResult<Vec<u32>> {
        let mut blocks = self.cache.with(py, |cache| cache.block_ids(self.id, group))?;
        Ok(blocks.split_off(first.min(blocks.len())))
    }

    fn append(&self, tokens: &Bound<'_, PyAny>) -> PyResult<()> {
        let ids = convert::naturals(tokens, "token ids")?;
        self.cache.with(tokens.py(), |cache| cache.append(self.id, &ids))
    }

    fn rewind(&self, py: Python<'_>, count: usize) -> PyResult<()> {
        self.cache.with(py, |cache| cache.rewind(self.id, count))
    }

    fn fork(&self, py: Python<'_>) -> PyResult<Self> {
        heap::require_room(self.known_tokens(py)? * convert::BYTES_PER_TOKEN)?;
        Self::new(py, &self.cache, |cache| cache.fork(self.id))
    }

    fn begin_gather<'py>(&self, py: Python<'py>, beam: usize) -> PyResult<Vec<Option<Pairs<'py>>>> {
        let copies = self.cache.with(py, |cache| cache.begin_gather(self.id, beam))?;
        Ok(copies.into_iter().map(|pairs| convert::copies(py, pairs)).collect())
    }

    fn end_gather(&self, py: Python<'_>, copied: bool) -> PyResult<()> {
        self.cache.try_clean_up(py, |cache| cache.end_gather(self.id, copied))
    }

    fn suspend<'py>(&self, py: Python<'py>) -> PyResult<Option<Transfer<'py>>> {
        Ok(self
            .cache
            .with(py, |cache| cache.suspend(self.id))?
            .map(|transfer| tiers::transfer(py, transfer)))
    }

    fn restore<'py>(&self, py: Python<'py>) -> PyResult<Option<Transfer<'py>>> {
        Ok(self
            .cache
            .with(py, |cache| cache.restore(self.id))?
            .map(|transfer| tiers::transfer(py, transfer)))
    }

    fn awaited_transfer(&self, py: Python<'_>) -> PyResult<u64> {
        self.cache.with(py, |cache| Ok(cache.awaited_transfer(self.id)))
    }

    fn store_lookup(&self, py: Python<'_>) -> PyResult<StoreLookup> {
        let lookup = self.cache.with(py, |cache| cache.store_lookup(self.id))?;
        Ok(StoreLookup { cache: self.cache.clone(), lookup })
    }

    fn supply<'py>(
        &self,
        py: Python<'py>,
        lookup: &StoreLookup,
        part: usize,
        indices: Vec<usize>,
    ) -> PyResult<Option<Supplied<'py>>> {
        let blocks: Vec<_> = indices.iter().copied().zip(lookup.keys(0, indices.clone())).collect();
        let (supplied, is_counted) = self.cache.with(py, |cache| {
            Ok((cache.supply(self.id, part, &blocks)?, cache.sequence(self.id)?.is_counted()))
        })?;
        Ok(supplied.map(|new| {
            let hit_tokens = if is_counted { new.tokens } else { 0 };
            (tiers::transfer(py, new.transfer), new.blocks, new.records, hit_tokens)
        }))
    }

    fn set_branch_point(&self, py: Python<'_>, position: usize) -> PyResult<()> {
        self.cache.with(py, |cache| cache.set_branch_point(self.id, position))
    }

    fn set_rewrite_point(&self, py: Python<'_>, position: usize) -> PyResult<()> {
        self.cache.with(py, |cache| cache.set_rewrite_point(self.id, position))
    }

    fn prefix(&self, py: Python<'_>) -> PyResult<PrefixHandle> {
        let id = self.cache.with(py, |cache| cache.prefix(self.id))?;
        Ok(PrefixHandle { cache: self.cache.clone(), id })
    }

    fn close(&self) {
        self.cache.clean_up(|cache| {
            if let Ok(sequence) = cache.sequence(self.id) {
                self.cached_tokens.store(sequence.cached_tokens(), Relaxed);
            }
            cache.close(self.id);
        });
    }
}

impl Drop for SequenceHandle {
    fn drop(&mut self) {
        self.close();
    }
}
