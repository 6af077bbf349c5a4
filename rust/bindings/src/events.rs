//! A subscription to events, which ends when its handle is dropped.

use kvgrove_core::{Digest, Event, NumberedEvent, SubscriberId, Tier};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};

use crate::convert::KVGroveError;
use crate::shared::Shared;

/// The event's kind, and its fields by name.
type Fields<'py> = (&'static str, Bound<'py, PyDict>);

#[pyclass(frozen, module = "kvgrove._native")]
pub struct SubscriberHandle {
    cache: Shared,
    id: SubscriberId,
}

impl SubscriberHandle {
    pub fn new(cache: &Shared, max_events: usize, waker: Bound<'_, PyAny>) -> PyResult<Self> {
        let py = waker.py();
        let id = cache.with(py, |cache| cache.subscribe(max_events))?;
        cache.add_waker(py, id, waker.unbind());
        Ok(Self { cache: cache.clone(), id })
    }
}

#[pymethods]
impl SubscriberHandle {
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Fields<'py>>> {
        let event = self.cache.with(py, |cache| Ok(cache.next_event(self.id)))?;
        event.map(|event| fields(py, &event)).transpose()
    }

    fn snapshot<'py>(&self, py: Python<'py>) -> PyResult<Vec<Fields<'py>>> {
        let events = self.cache.with(py, |cache| cache.snapshot(self.id))?;
        events.iter().map(|event| fields(py, event)).collect()
    }

    fn close(&self) {
        self.cache.clean_up(|cache| cache.unsubscribe(self.id));
        Python::try_attach(|py| self.cache.remove_waker(py, self.id));
    }
}

impl Drop for SubscriberHandle {
    fn drop(&mut self) {
        self.close();
    }
}

fn fields<'py>(
    py: Python<'py>,
    NumberedEvent { number, event, .. }: &NumberedEvent,
) -> PyResult<Fields<'py>> {
    let fields = PyDict::new(py);
    fields.set_item("id", number)?;
    let blocks = |digests: &[Digest], tier| {
        let digests = PyTuple::new(py, digests.iter().map(|digest| PyBytes::new(py, digest)))?;
        fields.set_item("digests", digests)?;
        match tier {
            Tier::Store(index) => fields.set_item("tier", 2 + index),
            memory => fields.set_item("tier", usize::from(memory == Tier::Host)),
        }
    };
    let kind = match &**event {
        Event::Stored { digests, parent, tokens, media, scope, tier, priority, .. } => {
            blocks(digests, *tier)?;
            fields.set_item("parent", parent)?;
            let packed: Vec<_> = tokens.iter().flat_map(|token| token.to_ne_bytes()).collect();
            fields.set_item("tokens", PyBytes::new(py, &packed))?;
            let spans = media.iter().map(|span| (span.start, span.end, &span.digest));
            fields.set_item("media", spans.collect::<Vec<_>>())?;
            fields.set_item("salt", &scope.salt)?;
            fields.set_item("adapter", &scope.adapter)?;
            fields.set_item("priority", priority)?;
            "stored"
        }
        Event::Updated { digests, tier, priority, .. } => {
            blocks(digests, *tier)?;
            fields.set_item("priority", priority)?;
            "updated"
        }
        Event::Removed { digests, tier, .. } => {
            blocks(digests, *tier)?;
            "removed"
        }
        Event::Cleared => "cleared",
        Event::Gap { missed, .. } => {
            fields.set_item("missed", missed)?;
            "gap"
        }
        _ => return Err(KVGroveError::new_err(format!("{event:?} has no form in Python"))),
    };
    Ok((kind, fields))
}
