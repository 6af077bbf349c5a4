//! A step, which is aborted if its handle is dropped before it ends.

use kvgrove_core::{
    BlockId, Cache, Indirection, Inputs, LayerKind, Matrix, Next, Outcome, StepId, TransferNumber,
    Trees,
};
use numpy::IntoPyArray;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};

use crate::shared::Shared;
use crate::{convert, heap};

/// The arguments of a commit.
struct CommitArguments {
    tokens: Option<Vec<u32>>,
    parents: Option<Vec<usize>>,
    accepted: Vec<Vec<usize>>,
    non_finite: Vec<usize>,
}

impl CommitArguments {
    fn new(
        tokens: Option<&Bound<'_, PyAny>>,
        parents: Option<&Bound<'_, PyAny>>,
        accepted: Option<Vec<Bound<'_, PyAny>>>,
        non_finite: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let paths = accepted.iter().flatten().map(|path| convert::sizes(path, "accepted"));
        let non_finite = non_finite.map(|indices| convert::sizes(indices, "non_finite"));
        Ok(Self {
            tokens: tokens.map(|tokens| convert::naturals(tokens, "token ids")).transpose()?,
            parents: parents.map(|parents| convert::sizes(parents, "parents")).transpose()?,
            accepted: paths.collect::<PyResult<_>>()?,
            non_finite: non_finite.transpose()?.unwrap_or_default(),
        })
    }

    fn outcome(&self) -> Outcome<'_> {
        let next = match (self.tokens.as_deref(), self.parents.as_deref()) {
            (None, None) => Next::Nothing,
            (Some(tokens), None) => Next::Tokens(tokens),
            (tokens, Some(parents)) => {
                Next::Children { tokens: tokens.unwrap_or_default(), parents }
            }
        };
        Outcome { next, accepted: &self.accepted, non_finite: &self.non_finite }
    }
}

/// An owned copy of a step's metadata. It is read under the cache's lock, and converted to Python
/// after.
struct OwnedMetadata {
    inputs: Inputs,
    block_tables: Vec<Matrix>,
    slots: Vec<Vec<i64>>,
    shared_prefixes: Vec<Vec<[i32; 3]>>,
    /// The indirection, and where each sequence's rows begin.
    beams: Option<(Indirection, Vec<i32>)>,
    /// The drafts' attention masks without a window.
    drafts: Option<Trees>,
    /// The drafts' masks in each group, if any draft is more than a chain.
    tree_masks: Option<Vec<Vec<u64>>>,
    state_slots: Option<Vec<[BlockId; 2]>>,
    adapters: Option<(Vec<Vec<u8>>, Vec<i32>)>,
    awaited_transfer: TransferNumber,
}

impl OwnedMetadata {
    fn read(cache: &Cache, step: StepId, has_transfers: bool) -> kvgrove_core::Result<Self> {
        let (metadata, kinds) = (cache.metadata(step)?, &cache.config().groups);
        let groups = || 0..kinds.len();
        let tree_masks = || kinds.iter().map(|&kind| metadata.trees(kind).masks).collect();
        let drafts = metadata.has_drafts().then(|| metadata.trees(LayerKind::Full));
        Ok(Self {
            inputs: metadata.inputs(),
            block_tables: groups().map(|group| metadata.block_table(group)).collect(),
            slots: groups().map(|group| metadata.slots(group)).collect(),
            shared_prefixes: groups().map(|group| metadata.shared_prefixes(group)).collect(),
            beams: metadata.indirection().map(|indirection| (indirection, metadata.row_starts())),
            tree_masks: (drafts.is_some() && metadata.has_trees()).then(tree_masks),
            drafts,
            state_slots: (cache.config().state_slots > 0).then(|| metadata.state_slots()),
            adapters: (metadata.adapters())
                .map(|(names, ids)| (names.into_iter().map(<[u8]>::to_vec).collect(), ids)),
            awaited_transfer: if has_transfers { cache.awaited_by_step(step)? } else { 0 },
        })
    }

    /// The fields of `AttentionMetadata`, in their order.
    fn into_fields(
        self,
        py: Python<'_>,
        copies: Vec<[BlockId; 2]>,
    ) -> PyResult<Bound<'_, PyTuple>> {
        let inputs = self.inputs;
        let block_tables = self.block_tables.into_iter().map(|table| convert::matrix(py, table));
        let slots = self.slots.into_iter().map(|slots| slots.into_pyarray(py));
        let shared_prefixes = (self.shared_prefixes.into_iter())
            .map(|ranges| convert::two_dimensional(py, ranges.into_flattened(), 3));
        let (indirection, row_starts) = self.beams.unzip();
        let indirection = indirection
            .map(|beams| (convert::matrix(py, beams.table), beams.starts.into_pyarray(py)));
        let (draft_starts, draft_masks) = self.drafts.map(|all| (all.starts, all.masks)).unzip();
        let tree_masks = (self.tree_masks)
            .map(|groups| PyTuple::new(py, groups.into_iter().map(|masks| masks.into_pyarray(py))));
        let (names, adapter_ids) = self.adapters.unzip();
        let decode = |name: &Vec<u8>| {
            PyString::from_encoded_object(
                &PyBytes::new(py, name),
                Some(c"utf-8"),
                Some(c"surrogatepass"),
            )
        };
        let adapters = names.iter().flatten().map(decode).collect::<PyResult<Vec<_>>>()?;
        let unknown = inputs.unknown_tokens.len();
        let token_sources = (unknown > 0).then(|| {
            convert::two_dimensional(
                py,
                [inputs.unknown_tokens, inputs.source_rows].concat(),
                unknown,
            )
        });
        let fields = [
            inputs.tokens.into_pyarray(py).into_any(),
            inputs.positions.into_pyarray(py).into_any(),
            inputs.query_starts.into_pyarray(py).into_any(),
            inputs.seq_lens.into_pyarray(py).into_any(),
            inputs.last_tokens.into_pyarray(py).into_any(),
            PyTuple::new(py, block_tables)?.into_any(),
            PyTuple::new(py, slots)?.into_any(),
            PyTuple::new(py, shared_prefixes)?.into_any(),
            token_sources.into_bound_py_any(py)?,
            row_starts.map(|starts| starts.into_pyarray(py)).into_bound_py_any(py)?,
            indirection.into_bound_py_any(py)?,
            draft_starts.map(|starts| starts.into_pyarray(py)).into_bound_py_any(py)?,
            draft_masks.map(|masks| masks.into_pyarray(py)).into_bound_py_any(py)?,
            tree_masks.transpose()?.into_bound_py_any(py)?,
            self.state_slots.and_then(|slots| convert::copies(py, slots)).into_bound_py_any(py)?,
            PyTuple::new(py, adapters)?.into_any(),
            adapter_ids.map(|ids| ids.into_pyarray(py)).into_bound_py_any(py)?,
            convert::copies(py, copies).into_bound_py_any(py)?,
            self.awaited_transfer.into_bound_py_any(py)?,
            // Only the runner adds padding and shifts positions.
            0.into_bound_py_any(py)?,
            py.None().into_bound(py),
        ];
        PyTuple::new(py, fields)
    }
}

#[pyclass(frozen, module = "kvgrove._native")]
pub struct StepHandle {
    cache: Shared,
    id: StepId,
    copies: Vec<[BlockId; 2]>,
    /// Whether the step may overlap others. Its runner then writes the recurrent states before the
    /// commit, so a dropped handle must assume that the old states are gone.
    may_overlap: bool,
}

impl StepHandle {
    pub fn new(cache: &Shared, id: StepId, copies: Vec<[BlockId; 2]>, may_overlap: bool) -> Self {
        Self { cache: cache.clone(), id, copies, may_overlap }
    }
}

#[pymethods]
impl StepHandle {
    fn metadata<'py>(&self, py: Python<'py>, has_transfers: bool) -> PyResult<Bound<'py, PyTuple>> {
        heap::require_room(
            self.cache.with(py, |cache| Ok(cache.metadata(self.id)?.peak_bytes()))?,
        )?;
        let metadata =
            self.cache.with(py, |cache| OwnedMetadata::read(cache, self.id, has_transfers))?;
        metadata.into_fields(py, self.copies.clone())
    }

    fn check_commit(
        &self,
        py: Python<'_>,
        tokens: Option<&Bound<'_, PyAny>>,
        parents: Option<&Bound<'_, PyAny>>,
        accepted: Option<Vec<Bound<'_, PyAny>>>,
    ) -> PyResult<()> {
        let arguments = CommitArguments::new(tokens, parents, accepted, None)?;
        self.cache.with(py, |cache| cache.check_commit(self.id, arguments.outcome()))
    }

    fn commit(
        &self,
        py: Python<'_>,
        tokens: Option<&Bound<'_, PyAny>>,
        parents: Option<&Bound<'_, PyAny>>,
        accepted: Option<Vec<Bound<'_, PyAny>>>,
        non_finite: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let arguments = CommitArguments::new(tokens, parents, accepted, non_finite)?;
        self.cache.with(py, |cache| cache.commit_outcome(self.id, arguments.outcome()))
    }

    fn abort(&self, py: Python<'_>, finished: bool) -> PyResult<()> {
        let abort = if finished { Cache::abort_finished } else { Cache::abort };
        self.cache.try_clean_up(py, |cache| abort(cache, self.id))
    }
}

impl Drop for StepHandle {
    fn drop(&mut self) {
        self.cache.clean_up(|cache| cache.abandon(self.id, self.may_overlap));
    }
}
