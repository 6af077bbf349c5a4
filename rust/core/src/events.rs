//! Changes to what is cached, in a bounded queue for each subscriber.

use std::collections::VecDeque;
use std::sync::Arc;

use slotmap::SlotMap;

use crate::{Digest, Priority, Scope, Tier, Token};

slotmap::new_key_type! {
    /// Names a subscriber of one cache.
    pub struct SubscriberId;
}

/// A change to the blocks that a lookup can find.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A chain of blocks was added.
    Stored {
        /// One for each block.
        digests: Vec<Digest>,
        /// The block before the first, unless that begins a prompt.
        parent: Option<Digest>,
        /// The blocks' tokens, end to end. A block that is not full comes alone.
        tokens: Vec<Token>,
        /// Whose they are.
        scope: Arc<Scope>,
        /// Where they are.
        tier: Tier,
        /// How hard they are kept.
        priority: Priority,
    },
    /// Blocks have another tier or priority.
    Updated {
        /// The blocks.
        digests: Vec<Digest>,
        /// Where they are now.
        tier: Tier,
        /// Their priority now.
        priority: Priority,
    },
    /// Blocks are gone. Any that continued them have gone before.
    Removed {
        /// The blocks, in the order of their prompt.
        digests: Vec<Digest>,
        /// Where they were.
        tier: Tier,
    },
    /// All blocks are gone.
    Cleared,
    /// The subscriber fell behind, and lost so many events. It needs a snapshot.
    Gap(u64),
}

/// An event and its number. A subscriber's numbers count up from 0, and a gap has that of the first
/// event that it stands for.
pub type Numbered = (u64, Arc<Event>);

#[derive(Debug)]
struct Queue {
    events: VecDeque<Arc<Event>>,
    capacity: usize,
    /// The events that were dropped from the front since the last read.
    missed: u64,
    /// The number of the next event that is read.
    number: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Subscribers {
    queues: SlotMap<SubscriberId, Queue>,
    /// The number of events so far.
    pub sent: u64,
}

impl Subscribers {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Adds one whose first events are `backlog`, however many those are.
    pub fn add(&mut self, capacity: usize, backlog: Vec<Event>) -> SubscriberId {
        let events: VecDeque<_> = backlog.into_iter().map(Arc::new).collect();
        self.queues.insert(Queue { events, capacity, missed: 0, number: 0 })
    }

    pub fn remove(&mut self, id: SubscriberId) {
        self.queues.remove(id);
    }

    /// Queues an event for everyone. A queue that is full loses its oldest.
    pub fn send(&mut self, event: Event) {
        let event = Arc::new(event);
        self.sent += 1;
        for queue in self.queues.values_mut() {
            if queue.events.len() >= queue.capacity {
                queue.events.pop_front();
                queue.missed += 1;
            }
            queue.events.push_back(Arc::clone(&event));
        }
    }

    pub fn next(&mut self, id: SubscriberId) -> Option<Numbered> {
        let queue = self.queues.get_mut(id)?;
        let (count, event) = match std::mem::take(&mut queue.missed) {
            0 => (1, queue.events.pop_front()?),
            missed => (missed, Arc::new(Event::Gap(missed))),
        };
        queue.number += count;
        Some((queue.number - count, event))
    }

    /// Drops what a subscriber has not read, and numbers `events` as if it had read those instead.
    pub fn skip_to(&mut self, id: SubscriberId, events: Vec<Event>) -> Option<Vec<Numbered>> {
        let queue = self.queues.get_mut(id)?;
        queue.events.clear();
        queue.missed = 0;
        let first = queue.number;
        queue.number += events.len() as u64;
        Some((first..).zip(events.into_iter().map(Arc::new)).collect())
    }
}
