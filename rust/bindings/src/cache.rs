//! The handle of a cache, and the calls that take no single sequence or step.

use kvgrove_core::{
    BlockId, Cache, Claim, Config, ConversationId, Eviction, LayerKind, Media, Prompt, Reason,
    Retention, SequenceId, StepPart, TokenRange, Unused, Window,
};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple, PyWeakrefReference};

use crate::convert::{self, ArgumentTypeError, InvalidArgumentError, raise};
use crate::drafts::DraftHandle;
use crate::events::SubscriberHandle;
use crate::heap;
use crate::sequence::{SequenceBase, SequenceHandle};
use crate::shared::Shared;
use crate::step::StepHandle;
use crate::tiers::{self, ChainHandle, StoreLookup, Transfer};

#[pyclass(frozen, module = "kvgrove._native")]
pub struct CacheHandle(Shared);

/// The salt, the adapter, and the start, the end and the digest of each span of media.
type Scope = (Option<Vec<u8>>, Option<Vec<u8>>, Vec<(usize, usize, Vec<u8>)>);

/// The ranges, each a start, an end, a priority and a duration, and then the claim for decoding.
type Claims = (Vec<(usize, usize, u8, f64)>, Option<(u8, f64)>);

/// The fields of `kvgrove.CacheConfig`, without its sizes.
#[derive(FromPyObject)]
struct ConfigFields {
    tokens_per_block: usize,
    reuse: bool,
    partial_reuse: bool,
    eviction: String,
    offload_min_priority: u8,
}

#[pymethods]
impl CacheHandle {
    #[new]
    fn new(
        fields: ConfigFields,
        capacity: [usize; 4],
        groups: Vec<(Option<usize>, usize, bool)>,
        store_min_priority: Option<u8>,
        identity: Vec<u8>,
        clock: Py<PyWeakrefReference>,
    ) -> PyResult<Self> {
        let mut config = Config::new(0, fields.tokens_per_block);
        [config.blocks, config.state_slots, config.host_blocks, config.host_state_slots] = capacity;
        let kind = |(size, sink_tokens, is_chunked): (Option<_>, _, _)| {
            size.map_or(LayerKind::Full, |size| {
                LayerKind::Window(Window { size, sink_tokens, is_chunked })
            })
        };
        config.groups = groups.into_iter().map(kind).collect();
        (config.reuse, config.partial_reuse) = (fields.reuse, fields.partial_reuse);
        config.store_min_priority = store_min_priority;
        config.offload_min_priority = fields.offload_min_priority;
        config.eviction = match fields.eviction.as_str() {
            "adaptive" => Eviction::Adaptive,
            "lru" => Eviction::Lru,
            other => return Err(InvalidArgumentError::new_err(format!("no eviction {other:?}"))),
        };
        heap::require_room(capacity.iter().sum::<usize>() * size_of::<BlockId>())?;
        Ok(Self(Shared::new(Cache::with_identity(config, identity).map_err(raise)?, clock)))
    }

    #[pyo3(signature = (tokens, scope, max_reuse, claims, partial_reuse = true, is_counted = true, conversation = 0))]
    #[expect(clippy::too_many_arguments, reason = "one for each field of `Prompt`")]
    fn open(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        max_reuse: Option<usize>,
        claims: Option<Claims>,
        partial_reuse: bool,
        is_counted: bool,
        conversation: u64,
    ) -> PyResult<SequenceHandle> {
        let mut prompt = self.prompt(tokens, scope, max_reuse, claims)?;
        (prompt.partial_reuse, prompt.is_counted) = (partial_reuse, is_counted);
        prompt.conversation = ConversationId::new(conversation);
        SequenceHandle::new(tokens.py(), &self.0, |cache| cache.open(prompt))
    }

    fn open_for_prefetch(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        max_reuse: Option<usize>,
        conversation: u64,
    ) -> PyResult<SequenceHandle> {
        let mut prompt = self.prompt(tokens, scope, max_reuse, None)?;
        (prompt.is_prefetch, prompt.is_counted) = (true, false);
        prompt.conversation = ConversationId::new(conversation);
        SequenceHandle::new(tokens.py(), &self.0, |cache| cache.open(prompt))
    }

    fn peek(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        max_reuse: Option<usize>,
    ) -> PyResult<(usize, usize, usize, &'static str, Option<usize>)> {
        let prompt = self.prompt(tokens, scope, max_reuse, None)?;
        let found = self.0.with(tokens.py(), |cache| cache.peek(&prompt))?;
        let (reason, position) = match found.reason {
            Reason::EndOfPrompt => ("end_of_prompt", None),
            Reason::MaxReuse => ("max_reuse", None),
            Reason::Evicted => ("evicted", None),
            Reason::Differs(position) => ("differs", Some(position)),
            Reason::NeverSeen => ("never_seen", None),
            Reason::BlockBorder => ("block_border", None),
            Reason::NotResumable => ("not_resumable", None),
            Reason::ReuseOff => ("reuse_off", None),
            _ => ("unknown", None),
        };
        Ok((found.tokens, found.host_tokens, found.live_blocks, reason, position))
    }

    fn prefix_hit(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        max_reuse: Option<usize>,
    ) -> PyResult<(usize, usize, usize, usize, bool)> {
        let prompt = self.prompt(tokens, scope, max_reuse, None)?;
        let hit = self.0.with(tokens.py(), |cache| cache.peek(&prompt))?;
        Ok((hit.tokens, hit.host_tokens, hit.live_blocks, hit.evicted_tokens, hit.is_continuation))
    }

    fn releases(&self, py: Python<'_>) -> PyResult<u64> {
        self.0.with(py, |cache| Ok(cache.releases()))
    }

    fn has_unused(
        &self,
        py: Python<'_>,
        blocks: usize,
        slots: usize,
        since: u64,
        priority: u8,
    ) -> PyResult<bool> {
        self.0.with(py, |cache| Ok(cache.has_unused(blocks, slots, Unused { since, priority })))
    }

    fn end_conversation(&self, conversation: ConversationId) {
        self.0.clean_up(|cache| cache.end_conversation(conversation));
    }

    fn store_lookup(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        max_reuse: Option<usize>,
        matched: usize,
    ) -> PyResult<StoreLookup> {
        let prompt = self.prompt(tokens, scope, max_reuse, None)?;
        let lookup =
            self.0.with(tokens.py(), |cache| cache.store_lookup_for_prompt(&prompt, matched))?;
        Ok(StoreLookup { cache: self.0.clone(), lookup })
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
        sequences: &Bound<'py, PyTuple>,
        counts: Option<&Bound<'py, PyAny>>,
        supplied: Option<Vec<usize>>,
        drafts: Option<Vec<Option<Bound<'py, DraftHandle>>>>,
        may_follow: bool,
    ) -> PyResult<(StepHandle, Vec<Transfer<'py>>)> {
        let (py, mut parts) =
            (sequences.py(), self.parts(sequences, counts, supplied, may_follow)?);
        if let Some(drafts) = drafts {
            require_one_each("drafts", drafts.len(), parts.len())?;
            let drafts =
                drafts.iter().map(|draft| draft.as_ref().map(|draft| draft.get().0.clone()));
            parts
                .iter_mut()
                .zip(drafts)
                .for_each(|(part, draft)| part.draft = draft.unwrap_or_default());
        }
        let prepared = self.0.with(py, |cache| cache.prepare_parts(&parts))?;
        let transfers =
            prepared.transfers.into_iter().map(|transfer| tiers::transfer(py, transfer)).collect();
        Ok((StepHandle::new(&self.0, prepared.step, prepared.copies, may_follow), transfers))
    }

    fn sleep<'py>(&self, py: Python<'py>) -> PyResult<Option<Transfer<'py>>> {
        Ok(self.0.with(py, Cache::sleep)?.map(|transfer| tiers::transfer(py, transfer)))
    }

    fn wake_up(&self) {
        self.0.clean_up(Cache::wake_up);
    }

    fn take_unsaved<'py>(
        &self,
        py: Python<'py>,
        size: usize,
        sizes: Vec<usize>,
    ) -> PyResult<Option<(Transfer<'py>, Vec<ChainHandle>)>> {
        let taken = self.0.with(py, |cache| cache.take_unsaved(size, &sizes))?;
        Ok(taken.map(|(transfer, chains)| {
            (tiers::transfer(py, transfer), chains.into_iter().map(ChainHandle).collect())
        }))
    }

    fn emit_saved(&self, store: usize, chain: &ChainHandle) {
        self.0.clean_up(|cache| cache.emit_saved(store, &chain.0));
    }

    fn emit_lost(&self, store: usize, digests: Vec<[u8; 32]>) {
        self.0.clean_up(|cache| cache.emit_lost(store, digests));
    }

    fn num_rows(&self, py: Python<'_>, sequences: &Bound<'_, PyTuple>) -> PyResult<usize> {
        let ids = self.ids(sequences)?;
        self.0.with(py, |cache| ids.iter().map(|&id| Ok(cache.sequence(id)?.width())).sum())
    }

    fn cascade_order(
        &self,
        sequences: &Bound<'_, PyTuple>,
        counts: &Bound<'_, PyAny>,
    ) -> PyResult<Option<Vec<usize>>> {
        let (ids, counts) = (self.ids(sequences)?, convert::sizes(counts, "counts")?);
        require_one_each("counts", counts.len(), ids.len())?;
        let parts = Vec::from_iter(ids.into_iter().zip(counts));
        self.0.with(sequences.py(), |cache| cache.cascade_order(&parts))
    }

    fn headroom(&self, sequences: &Bound<'_, PyTuple>, may_follow: bool) -> PyResult<isize> {
        let parts = self.parts(sequences, None, None, may_follow)?;
        self.0.with(sequences.py(), |cache| cache.headroom(&parts))
    }

    fn chunked_headroom(&self, sequences: &Bound<'_, PyTuple>) -> PyResult<isize> {
        let parts = self.parts(sequences, None, None, true)?;
        self.0.with(sequences.py(), |cache| cache.chunked_headroom(&parts))
    }

    fn fit(
        &self,
        sequences: &Bound<'_, PyTuple>,
        counts: &Bound<'_, PyAny>,
        supplied: Option<Vec<usize>>,
    ) -> PyResult<Option<Vec<usize>>> {
        let parts = self.parts(sequences, Some(counts), supplied, true)?;
        self.0.with(counts.py(), |cache| cache.fit(&parts))
    }

    fn reset(&self, identity: Vec<u8>) {
        self.0.clean_up(|cache| cache.reset(identity));
    }

    fn set_identity(&self, py: Python<'_>, identity: Vec<u8>) -> PyResult<()> {
        self.0.with(py, |cache| cache.set_identity(identity))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyDict>, Vec<[usize; 2]>)> {
        let (stats, groups) = self.0.with(py, |cache| Ok((cache.stats(), cache.group_stats())))?;
        let host = stats.host;
        let counts = [
            ("total_blocks", stats.total_blocks as u64),
            ("free_blocks", stats.free_blocks as u64),
            ("cached_blocks", stats.cached_blocks as u64),
            ("live_blocks", stats.live_blocks as u64),
            ("peak_live_blocks", stats.peak_live_blocks as u64),
            ("hit_tokens", stats.hit_tokens),
            ("query_tokens", stats.query_tokens),
            ("device_hit_tokens", stats.device_hit_tokens),
            ("unsaved_blocks", stats.unsaved_blocks),
            ("host_total_blocks", host.total_blocks as u64),
            ("host_free_blocks", host.free_blocks as u64),
            ("host_cached_blocks", host.cached_blocks as u64),
            ("host_live_blocks", host.live_blocks as u64),
            ("host_hit_tokens", host.hit_tokens),
            ("offloaded_blocks", host.offloaded_blocks),
            ("loaded_blocks", host.loaded_blocks),
            ("offloaded_slots", host.offloaded_slots),
            ("loaded_slots", host.loaded_slots),
            ("free_slots", stats.slots.free as u64),
            ("cached_slots", stats.slots.cached as u64),
            ("live_slots", stats.slots.live as u64),
            ("peak_live_slots", stats.slots.peak_live as u64),
        ];
        let groups = groups.iter().map(|group| [group.live_blocks, group.cached_blocks]);
        Ok((counts.into_py_dict(py)?, groups.collect()))
    }

    fn decoder_state(&self, py: Python<'_>) -> PyResult<(usize, usize)> {
        self.0.with(py, |cache| {
            Ok((cache.decoder_state().slots_in_use(), cache.decoder_state().bytes()))
        })
    }

    fn check_invariants(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |cache| {
            cache.check_invariants();
            Ok(())
        })
    }
}

impl CacheHandle {
    fn parts(
        &self,
        sequences: &Bound<'_, PyTuple>,
        counts: Option<&Bound<'_, PyAny>>,
        supplied: Option<Vec<usize>>,
        may_follow: bool,
    ) -> PyResult<Vec<StepPart>> {
        let part = |id| {
            let mut part = StepPart::new(id);
            part.may_follow = may_follow;
            part
        };
        let mut parts: Vec<_> = self.ids(sequences)?.into_iter().map(part).collect();
        if let Some(counts) = counts.map(|counts| convert::sizes(counts, "counts")).transpose()? {
            require_one_each("counts", counts.len(), parts.len())?;
            parts.iter_mut().zip(counts).for_each(|(part, count)| part.count = Some(count));
        }
        parts
            .iter_mut()
            .zip(supplied.unwrap_or_default())
            .for_each(|(part, supplied)| part.supplied = supplied);
        Ok(parts)
    }

    fn ids(&self, sequences: &Bound<'_, PyTuple>) -> PyResult<Vec<SequenceId>> {
        let mut ids = Vec::with_capacity(sequences.len());
        let mut checked_type = std::ptr::null_mut();
        for (index, item) in sequences.iter_borrowed().enumerate() {
            if item.get_type_ptr() != checked_type && !item.is_instance_of::<SequenceBase>() {
                let kind = item.get_type().name()?;
                let text = format!("seqs must hold sequences from `open`, not a {kind}");
                return Err(ArgumentTypeError::new_err(text));
            }
            checked_type = item.get_type_ptr();
            // SAFETY: its type has been checked, for this item or for an earlier one of the tuple.
            let handle = unsafe { item.cast_unchecked::<SequenceBase>() }.get().handle.get();
            if !handle.cache.is(&self.0) {
                let text = format!("sequence {index} belongs to another cache");
                return Err(InvalidArgumentError::new_err(text));
            }
            ids.push(handle.id);
        }
        Ok(ids)
    }

    fn prompt(
        &self,
        tokens: &Bound<'_, PyAny>,
        scope: Scope,
        max_reuse: Option<usize>,
        claims: Option<Claims>,
    ) -> PyResult<Prompt> {
        let mut prompt = Prompt::new(convert::naturals(tokens, "token ids")?);
        (prompt.scope.salt, prompt.scope.adapter) = (scope.0, scope.1);
        prompt.media.extend(scope.2.into_iter().map(|(start, end, digest)| Media {
            start,
            end,
            digest,
        }));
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

fn require_one_each(name: &str, given: usize, sequences: usize) -> PyResult<()> {
    if given == sequences {
        return Ok(());
    }
    Err(InvalidArgumentError::new_err(format!("got {given} {name} for {sequences} sequences")))
}
