//! The cache's own calls.

use kvgrove_core::{
    Cache, Claim, Config, Eviction, Prompt, Reason, Retention, SequenceId, TokenRange,
};
use numpy::PyArray2;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use crate::convert::{self, InvalidArgumentError, raise};
use crate::events::SubscriberHandle;
use crate::sequence::SequenceHandle;
use crate::shared::Shared;
use crate::step::StepHandle;

#[pyclass(frozen, module = "kvgrove._native")]
pub struct Books(Shared);

/// The salt and the adapter.
type Scope = (Option<Vec<u8>>, Option<Vec<u8>>);

/// The ranges, each a start, an end, a priority and a duration, and then the claim for decoding.
type Claims = (Vec<(usize, usize, u8, f64)>, Option<(u8, f64)>);

#[pymethods]
impl Books {
    #[new]
    fn new(
        blocks: usize,
        tokens_per_block: usize,
        reuse: bool,
        partial_reuse: bool,
        eviction: &str,
        identity: Vec<u8>,
        clock: Py<PyWeakrefReference>,
    ) -> PyResult<Self> {
        let mut config = Config::new(blocks, tokens_per_block);
        (config.reuse, config.partial_reuse) = (reuse, partial_reuse);
        config.eviction = match eviction {
            "adaptive" => Eviction::Adaptive,
            "lru" => Eviction::Lru,
            _ => return Err(InvalidArgumentError::new_err(format!("no eviction {eviction:?}"))),
        };
        Ok(Self(Shared::new(Cache::with_identity(config, identity).map_err(raise)?, clock)))
    }

    fn open(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        max_reuse: Option<usize>,
        claims: Option<Claims>,
    ) -> PyResult<SequenceHandle> {
        let prompt = self.prompt(tokens, scope, max_reuse, claims)?;
        SequenceHandle::new(tokens.py(), &self.0, |cache| cache.open(prompt))
    }

    fn peek(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        max_reuse: Option<usize>,
    ) -> PyResult<(usize, usize, &'static str, Option<usize>)> {
        let prompt = self.prompt(tokens, scope, max_reuse, None)?;
        let found = self.0.with(tokens.py(), |cache| cache.peek(&prompt))?;
        let (reason, position) = match found.reason {
            Reason::EndOfPrompt => ("end_of_prompt", None),
            Reason::MaxReuse => ("max_reuse", None),
            Reason::Evicted => ("evicted", None),
            Reason::Differs(position) => ("differs", Some(position)),
            Reason::NeverSeen => ("never_seen", None),
            Reason::BlockBorder => ("block_border", None),
            Reason::ReuseOff => ("reuse_off", None),
            _ => ("unknown", None),
        };
        Ok((found.tokens, found.live_blocks, reason, position))
    }

    fn retain(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        claims: Claims,
        start: usize,
    ) -> PyResult<usize> {
        let prefix = self.prompt(tokens, scope, None, Some(claims))?;
        self.0.with(tokens.py(), |cache| cache.retain(&prefix, start))
    }

    fn evict(&self, tokens: &Bound<'_, PyAny>, scope: Scope, start: usize) -> PyResult<usize> {
        let prefix = self.prompt(tokens, scope, None, None)?;
        self.0.with(tokens.py(), |cache| cache.evict(&prefix, start))
    }

    fn priority(&self, py: Python<'_>, block: u32) -> PyResult<u8> {
        self.0.with(py, |cache| Ok(cache.priority(block)))
    }

    fn subscribe(&self, max_events: usize, waker: Bound<'_, PyAny>) -> PyResult<SubscriberHandle> {
        SubscriberHandle::new(&self.0, max_events, waker)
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

    fn reset(&self, identity: Vec<u8>) {
        self.0.let_go(|cache| cache.reset(identity));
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
        match handles().position(|handle| !handle.cache.is(&self.0)) {
            None => Ok(handles().map(|handle| handle.id).collect()),
            Some(index) => {
                let text = format!("sequence {index} belongs to another cache");
                Err(InvalidArgumentError::new_err(text))
            }
        }
    }

    fn prompt(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        max_reuse: Option<usize>,
        claims: Option<Claims>,
    ) -> PyResult<Prompt> {
        let mut prompt = Prompt::new(convert::naturals(tokens, "token ids")?);
        (prompt.scope.salt, prompt.scope.adapter) = scope;
        prompt.max_reuse = max_reuse.unwrap_or(usize::MAX);
        if let Some((ranges, decode)) = claims {
            let claim = |priority, duration_s: f64| {
                if duration_s.is_finite() {
                    self.0.start_clock();
                }
                Claim { priority, duration_s }
            };
            let range = |(start, end, priority, duration_s)| TokenRange {
                start,
                end,
                claim: claim(priority, duration_s),
            };
            let decode = decode.map(|(priority, duration_s)| claim(priority, duration_s));
            let ranges = ranges.into_iter().map(range).collect();
            prompt.retention = Retention::new(ranges, decode).map_err(raise)?;
        }
        Ok(prompt)
    }
}
