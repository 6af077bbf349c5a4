//! Changes to what is cached, in a bounded queue for each subscriber.
//!
//! One event can hold a whole prompt, so a queue is bounded in bytes as well as in events.

use std::collections::VecDeque;
use std::sync::Arc;

use slotmap::SlotMap;

use crate::{Digest, Media, Priority, Scope, Tier, Token};

/// A queue holds the tokens and digests of this many full pools, or `MIN_BYTES` if that is more.
const POOLS: usize = 4;
const MIN_BYTES: usize = 16 << 20;

slotmap::new_key_type! {
    /// Names a subscriber of one cache.
    pub struct SubscriberId;
}

/// A change to the blocks that a lookup can find.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A chain of blocks was added.
    #[non_exhaustive]
    Stored {
        /// The digest of each block.
        digests: Vec<Digest>,
        /// The block before the first, unless that begins a prompt.
        parent: Option<Digest>,
        /// The blocks' tokens, end to end. A block that is not full comes alone.
        tokens: Vec<Token>,
        /// The spans that begin in the blocks, counted from their first token.
        media: Vec<Media>,
        /// The salt and the adapter of the blocks.
        scope: Arc<Scope>,
        /// The tier that has the blocks.
        tier: Tier,
        /// The blocks' retention priority.
        priority: Priority,
    },
    /// Blocks have another tier or priority.
    #[non_exhaustive]
    Updated {
        /// The blocks.
        digests: Vec<Digest>,
        /// The tier that has the blocks now.
        tier: Tier,
        /// Their priority now.
        priority: Priority,
    },
    /// Blocks were removed. Their descendants have been removed before them.
    #[non_exhaustive]
    Removed {
        /// The blocks, in the order of their prompt.
        digests: Vec<Digest>,
        /// The tier that had the blocks.
        tier: Tier,
    },
    /// All blocks are gone.
    Cleared,
    /// The subscriber fell behind, and needs a snapshot.
    #[non_exhaustive]
    Gap {
        /// The number of events that it lost.
        missed: u64,
    },
}

impl Event {
    /// The size of its tokens and digests.
    fn bytes(&self) -> usize {
        match self {
            Self::Stored { digests, tokens, media, .. } => {
                let media: usize = media.iter().map(|span| span.digest.len()).sum();
                size_of_val(&**digests) + size_of_val(&**tokens) + media
            }
            Self::Updated { digests, .. } | Self::Removed { digests, .. } => {
                size_of_val(&**digests)
            }
            Self::Cleared | Self::Gap { .. } => 0,
        }
    }
}

/// An event with its number in one subscriber's stream.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NumberedEvent {
    /// Numbers count up from 0. A gap has the number of the first event that was lost.
    pub number: u64,
    /// The event.
    pub event: Arc<Event>,
}

#[derive(Debug, Default)]
struct Queue {
    /// The blocks that were cached when the queue began. They are read first, and count against no
    /// bound.
    backlog: VecDeque<Event>,
    events: VecDeque<Arc<Event>>,
    capacity: usize,
    /// The total size of `events`.
    bytes: usize,
    /// The events that were dropped from the front since the last read.
    missed: u64,
    /// The number of the next event that is read.
    number: u64,
}

impl Queue {
    fn pop(&mut self) -> Option<Arc<Event>> {
        let backlog = self.backlog.pop_front().map(Arc::new);
        backlog.or_else(|| self.events.pop_front().inspect(|event| self.bytes -= event.bytes()))
    }
}

#[derive(Debug)]
pub(crate) struct Subscribers {
    max_bytes: usize,
    queues: SlotMap<SubscriberId, Queue>,
    /// The number of events so far.
    pub sent: u64,
}

impl Subscribers {
    pub fn new(pool_blocks: usize, tokens_per_block: usize) -> Self {
        let block_bytes = size_of::<Digest>() + tokens_per_block * size_of::<Token>();
        let max_bytes = (POOLS * pool_blocks * block_bytes).max(MIN_BYTES);
        Self { max_bytes, queues: SlotMap::with_key(), sent: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Adds a subscriber whose first events are `backlog`, which may exceed the capacity.
    pub fn add(&mut self, capacity: usize, backlog: Vec<Event>) -> SubscriberId {
        self.queues.insert(Queue { backlog: backlog.into(), capacity, ..Queue::default() })
    }

    pub fn remove(&mut self, id: SubscriberId) {
        self.queues.remove(id);
    }

    /// Queues an event for every subscriber. A full queue loses its oldest events.
    pub fn send(&mut self, event: Event) {
        let event = Arc::new(event);
        self.sent += 1;
        for queue in self.queues.values_mut() {
            queue.events.push_back(Arc::clone(&event));
            queue.bytes += event.bytes();
            while queue.events.len() > queue.capacity || queue.bytes > self.max_bytes {
                queue.pop();
                queue.missed += 1;
            }
        }
    }

    pub fn next(&mut self, id: SubscriberId) -> Option<NumberedEvent> {
        let queue = self.queues.get_mut(id)?;
        let (count, event) = match std::mem::take(&mut queue.missed) {
            0 => (1, queue.pop()?),
            missed => (missed, Arc::new(Event::Gap { missed })),
        };
        queue.number += count;
        Some(NumberedEvent { number: queue.number - count, event })
    }

    /// Drops what a subscriber has not read, and numbers `events` as if it had read those instead.
    pub fn skip_to(&mut self, id: SubscriberId, events: Vec<Event>) -> Option<Vec<NumberedEvent>> {
        let queue = self.queues.get_mut(id)?;
        let first = queue.number;
        let number = first + events.len() as u64;
        *queue = Queue { capacity: queue.capacity, number, ..Queue::default() };
        let numbered = |(number, event)| NumberedEvent { number, event: Arc::new(event) };
        Some((first..).zip(events).map(numbered).collect())
    }
}
