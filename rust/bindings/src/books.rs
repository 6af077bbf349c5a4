//! The cache, behind the lock that gives its tree one writer at a time.

use std::sync::{Arc, Mutex, PoisonError};

use kvgrove_core::{Cache, Config, Prompt, SequenceId};
use numpy::PyArray2;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::convert::{self, InvalidArgumentError, raise};
use crate::sequence::SequenceHandle;
use crate::step::StepHandle;

/// One cache, which its handles keep alive.
#[derive(Clone)]
pub struct Shared(Arc<Mutex<Cache>>);

impl Shared {
    /// Runs `action` under the lock, and lets go of the GIL while it waits for that.
    ///
    /// `action` is `Send`, so it has no Python object to touch. One could start a garbage collection
    /// that drops a handle, which would wait for this lock for ever.
    pub fn with<T>(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&mut Cache) -> kvgrove_core::Result<T> + Send,
    ) -> PyResult<T> {
        let mut cache = self.0.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        let result = action(&mut cache);
        drop(cache);
        result.map_err(raise)
    }

    /// Runs the last action of a handle that is being dropped.
    pub fn on_drop(&self, action: impl FnOnce(&mut Cache) + Send) {
        Python::try_attach(|py| {
            self.with(py, |cache| {
                action(cache);
                Ok(())
            })
        });
    }
}

#[pyclass(frozen, module = "kvgrove._native")]
pub struct Books(Shared);

type Identity = (Option<Vec<u8>>, Option<Vec<u8>>);

#[pymethods]
impl Books {
    #[new]
    fn new(
        blocks: usize,
        tokens_per_block: usize,
        reuse: bool,
        partial_reuse: bool,
    ) -> PyResult<Self> {
        let mut config = Config::new(blocks, tokens_per_block);
        (config.reuse, config.partial_reuse) = (reuse, partial_reuse);
        Ok(Self(Shared(Arc::new(Mutex::new(Cache::new(config).map_err(raise)?)))))
    }

    fn open(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Identity,
        max_reuse: Option<usize>,
    ) -> PyResult<SequenceHandle> {
        let prompt = prompt(tokens, scope, max_reuse)?;
        SequenceHandle::new(tokens.py(), &self.0, |cache| cache.open(prompt))
    }

    fn peek(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Identity,
        max_reuse: Option<usize>,
    ) -> PyResult<(usize, usize)> {
        let prompt = prompt(tokens, scope, max_reuse)?;
        let found = self.0.with(tokens.py(), |cache| cache.peek(&prompt))?;
        Ok((found.tokens, found.live_blocks))
    }

    fn prepare<'py>(
        &self,
        py: Python<'py>,
        sequences: Vec<Bound<'py, SequenceHandle>>,
        counts: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<(StepHandle, Option<Bound<'py, PyArray2<i64>>>)> {
        let ids = self.ids(&sequences)?;
        let counts = counts.map(|counts| convert::sizes(counts, "counts")).transpose()?;
        let prepared = self.0.with(py, |cache| cache.prepare(&ids, counts.as_deref()))?;
        Ok((StepHandle::new(&self.0, prepared.step), convert::copies(py, prepared.copies)))
    }

    fn headroom(
        &self,
        py: Python<'_>,
        sequences: Vec<Bound<'_, SequenceHandle>>,
    ) -> PyResult<isize> {
        let ids = self.ids(&sequences)?;
        self.0.with(py, |cache| cache.headroom(&ids))
    }

    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |cache| {
            cache.reset();
            Ok(())
        })
    }

    fn stats(&self, py: Python<'_>) -> PyResult<(usize, usize, usize, usize, usize, u64, u64)> {
        let stats = self.0.with(py, |cache| Ok(cache.stats()))?;
        Ok((
            stats.total_blocks,
            stats.free_blocks,
            stats.cached_blocks,
            stats.live_blocks,
            stats.peak_live_blocks,
            stats.hit_tokens,
            stats.query_tokens,
        ))
    }

    fn decoder_state(&self, py: Python<'_>) -> PyResult<(usize, usize)> {
        self.0.with(py, |cache| {
            Ok((cache.decoder_state().slots_in_use(), cache.decoder_state().bytes()))
        })
    }
}

impl Books {
    fn ids(&self, sequences: &[Bound<'_, SequenceHandle>]) -> PyResult<Vec<SequenceId>> {
        let handles = || sequences.iter().map(Bound::get);
        match handles().position(|handle| !Arc::ptr_eq(&handle.cache.0, &self.0.0)) {
            None => Ok(handles().map(|handle| handle.id).collect()),
            Some(index) => {
                let text = format!("sequence {index} belongs to another cache");
                Err(InvalidArgumentError::new_err(text))
            }
        }
    }
}

fn prompt(
    tokens: &Bound<'_, PyAny>,
    scope: Identity,
    max_reuse: Option<usize>,
) -> PyResult<Prompt> {
    let mut prompt = Prompt::new(convert::naturals(tokens, "token ids")?);
    (prompt.scope.salt, prompt.scope.adapter) = scope;
    prompt.max_reuse = max_reuse.unwrap_or(usize::MAX);
    Ok(prompt)
}
