//! Opening, editing and closing sequences between steps. Nothing here allocates a block, so nothing
//! waits.

use std::borrow::Cow;

use super::{Cache, require_tokens};
use crate::checkpoint::Checkpoints;
use crate::error::require;
use crate::eviction::AccessFeatures;
use crate::sequence::{Location, State};
use crate::tier::Memory::{Device, Host};
use crate::tree::{LockKind, PrefixMatch};
use crate::{
    ConversationId, Media, RESERVED_BLOCK, Result, Retention, Scope, Sequence, SequenceId, Token,
    media,
};

/// The tokens and options that a sequence is opened with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prompt {
    /// The token ids. There must be at least one.
    pub tokens: Vec<Token>,
    /// The salt and the adapter, which decide whose K and V the prompt may share.
    pub scope: Scope,
    /// The spans whose K and V depend on more than their tokens, such as images.
    pub media: Vec<Media>,
    /// The most tokens to match. The last token never matches, since its logits are needed.
    pub max_reuse: usize,
    /// Whether the sequence may match and publish part of a block, if the cache's config allows
    /// that.
    pub partial_reuse: bool,
    /// The priorities that the sequence asks for its blocks.
    pub retention: Retention,
    /// Whether its tokens and its hits, later ones included, count in the statistics.
    pub is_counted: bool,
    /// The named conversation of which it is a turn, for [`Cache::end_conversation`].
    pub conversation: Option<ConversationId>,
    /// Whether it is opened only to load its blocks, which tells the eviction policy nothing.
    pub is_prefetch: bool,
}

impl Prompt {
    /// A prompt in the default scope that matches as much as it can.
    pub fn new(tokens: Vec<Token>) -> Self {
        Self {
            tokens,
            scope: Scope::default(),
            media: Vec::new(),
            max_reuse: usize::MAX,
            partial_reuse: true,
            retention: Retention::default(),
            is_counted: true,
            conversation: None,
            is_prefetch: false,
        }
    }

    fn validate(&self) -> Result<()> {
        require!(!self.tokens.is_empty(), "the prompt is empty: it needs at least one token");
        media::validate(&self.media, self.tokens.len())?;
        require_tokens(&self.tokens)
    }
}

impl Cache {
    /// Opens a sequence, and locks the longest cached prefix of its prompt, on the device or the
    /// host.
    pub fn open(&mut self, mut prompt: Prompt) -> Result<SequenceId> {
        if let Cow::Owned(tree_tokens) = self.tree_tokens(&prompt)? {
            prompt.tokens = tree_tokens;
        }
        let Prompt { tokens, scope, max_reuse, partial_reuse, retention, is_counted, .. } = prompt;
        let (root, has_adapter) = (self.tree.find_root(&scope), scope.adapter.is_some());
        let root = root.unwrap_or_else(|| self.tree.new_root(scope, self.config.reuse));
        let found = self.tree.lookup(root, &tokens);
        let cached = self.reusable(&tokens, max_reuse, partial_reuse, found);
        let mut access = if prompt.is_prefetch {
            AccessFeatures::default()
        } else {
            self.tree.record_access(found, &tokens)
        };
        (access.conversation, access.is_prefetch) = (prompt.conversation, prompt.is_prefetch);
        let checkpoints = self.choose_checkpoints(&tokens, &retention, found, cached);
        let retention_map = self.tree.retention_map(&retention, tokens.len());
        let lock = self.tree.split_at_token(found.node, cached);
        self.tree.acquire(lock, LockKind::Pin, &retention_map);
        let on_device = self.tree.device_tokens(lock.last(), cached);

        let shared_blocks = cached / self.config.tokens_per_block;
        let table = |_| {
            let mut table = Vec::with_capacity(tokens.len() / self.config.tokens_per_block + 1);
            table.resize(shared_blocks, RESERVED_BLOCK);
            table
        };
        let mut tables: Box<[_]> = (0..self.config.groups.len()).map(table).collect();
        self.tree.read_blocks(lock.prefix_node, 0, &mut tables);
        if is_counted {
            self.counters.query_tokens += tokens.len() as u64;
            self.counters.hit_tokens += cached as u64;
            self.counters.device_hit_tokens += on_device as u64;
            self.counters.host.hit_tokens += (cached - on_device) as u64;
        }
        let id = self.sequences.insert(Sequence {
            tokens,
            computed: cached,
            cached,
            max_reuse,
            partial_reuse,
            shared_blocks,
            tables,
            lock,
            aux_blocks: Vec::new(),
            states: Vec::new(),
            snapshot: None,
            checkpoints,
            retention_map,
            access,
            beams: None,
            state: State::Idle,
            location: if on_device == cached { Location::Device } else { Location::Loading },
            reserved: [None; 2],
            duplicates: Vec::new(),
            is_ending: false,
            is_tainted: false,
            is_counted,
            has_adapter,
        });
        self.supersede_earlier_turns(id);
        self.resume_from_snapshot(id);
        self.update_locks(id);
        self.update_peak();
        Ok(id)
    }

    /// Validates a prompt, and returns its tokens as the tree stores them, with media ids in place.
    pub(super) fn tree_tokens<'a>(&mut self, prompt: &'a Prompt) -> Result<Cow<'a, [Token]>> {
        prompt.validate()?;
        let mut tokens = Cow::from(&prompt.tokens);
        if !prompt.media.is_empty() {
            self.tree.media_ids.insert_ids(tokens.to_mut(), &prompt.media);
            // The sweep keeps this prompt's ids, so that `peek` and `open` take the same path.
            if self.tree.media_ids.is_due(self.config.blocks + self.config.host_blocks) {
                let open = self.sequences.values().map(|seq| &*seq.tokens);
                self.tree.sweep_media_ids(open.chain([&*tokens]));
            }
        }
        Ok(tokens)
    }

    /// The longest hit within a match that the prompt allows and that every layer can resume from.
    pub(super) fn reusable(
        &self,
        prompt: &[Token],
        max_reuse: usize,
        partial_reuse: bool,
        found: PrefixMatch,
    ) -> usize {
        let limit = found.end.min(max_reuse).min(prompt.len() - 1);
        self.tree.resumable(found.node, self.granularity(partial_reuse), limit, LockKind::Pin)
    }

    /// A hit's length is a multiple of this: 1 with partial reuse, and otherwise the block size.
    pub(super) fn granularity(&self, partial_reuse: bool) -> usize {
        if self.config.partial_reuse && partial_reuse { 1 } else { self.config.tokens_per_block }
    }

    /// Adds known tokens.
    pub fn append(&mut self, id: SequenceId, tokens: &[Token]) -> Result<()> {
        self.sequence(id)?.require_ordinary("append to")?;
        require_tokens(tokens)?;
        let sequence = &mut self.sequences[id];
        sequence.tokens.extend_from_slice(tokens);
        if tokens.len() > 1 {
            sequence.checkpoints.prompt_tokens = sequence.tokens.len();
        }
        Ok(())
    }

    /// Drops the last `count` known tokens. Blocks that the tree owns are never written again.
    ///
    /// If the window blocks or the state at the new end are gone, earlier tokens are computed again
    /// too.
    pub fn rewind(&mut self, id: SequenceId, count: usize) -> Result<()> {
        self.sequence(id)?.require_ordinary("rewind")?;
        let known = self.sequences[id].tokens.len();
        require!(count <= known, "cannot rewind {count} tokens of a sequence of {known}");
        self.sequences[id].tokens.truncate(known - count);
        if known - count < self.sequences[id].computed {
            self.roll_back(id, known - count);
            self.update_peak();
        }
        Ok(())
    }

    /// Opens a second sequence with the same tokens, which shares all that has been computed.
    pub fn fork(&mut self, id: SequenceId) -> Result<SequenceId> {
        self.sequence(id)?.require_ordinary("fork")?;
        self.share_partial(id);
        let sequence = &self.sequences[id];
        self.tree.acquire(sequence.lock, sequence.lock_kind(), &sequence.retention_map);
        sequence.locked_aux_blocks().for_each(|aux| self.tree.lock_aux(aux, sequence.lock_kind()));
        let (rolling, unattached) = Default::default();
        let fork = Sequence {
            aux_blocks: sequence.aux_blocks.clone(),
            states: sequence.states.clone(),
            checkpoints: Checkpoints { rolling, unattached, ..sequence.checkpoints },
            tokens: sequence.tokens.clone(),
            cached: sequence.computed,
            tables: sequence.tables.clone(),
            retention_map: sequence.retention_map.clone(),
            beams: None,
            duplicates: Vec::new(),
            ..*sequence
        };
        Ok(self.sequences.insert(fork))
    }

    /// Moves a sequence's own partial block, if it has one, to a private node that the sequence
    /// borrows.
    pub(super) fn share_partial(&mut self, id: SequenceId) {
        let sequence = &mut self.sequences[id];
        if sequence.tables[0].len() > sequence.shared_blocks {
            let (prefix_node, end, index) =
                (sequence.lock.prefix_node, sequence.computed, sequence.shared_blocks);
            let node = self
                .tree
                .share_partial(prefix_node, sequence.block_source(end, self.tree.layout.full));
            sequence.lock.borrowed = Some(node);
            self.attach_window_blocks(id, node, index..index + 1);
            self.sequences[id].trim(index, usize::MAX, |_| ());
            self.update_locks(id);
        }
    }

    /// Publishes the partial last block and unlocks all blocks. Closing twice is harmless.
    ///
    /// A step that holds the sequence keeps its blocks until the step ends.
    pub fn close(&mut self, id: SequenceId) {
        match self.sequences.get_mut(id) {
            Some(sequence) if matches!(sequence.state, State::Busy | State::Closing) => {
                sequence.state = State::Closing;
            }
            Some(_) => self.free_sequence(id),
            None => {}
        }
    }

    /// Ends the use of a sequence by a gather or a step, unless another step still holds it.
    pub(super) fn end_use(&mut self, id: SequenceId) {
        let sequence = &mut self.sequences[id];
        match sequence.state {
            _ if sequence.reserved[0].is_some() => {}
            State::Closing => self.free_sequence(id),
            _ => sequence.state = if sequence.is_ending { State::Ended } else { State::Idle },
        }
    }

    fn free_sequence(&mut self, id: SequenceId) {
        self.publish_partial(id);
        let (lock, tree) = (self.sequences[id].lock, &mut self.tree);
        // A fork's partial block and a tainted sequence's blocks are private nodes below the public
        // ones.
        let last =
            tree.path(lock.last()).find(|&node| tree[node].public).unwrap_or(lock.prefix_node);
        tree.stamp_path(last, &self.sequences[id].access);
        self.keep_final_checkpoints(id, last);

        let (sequence, tree) =
            (self.sequences.remove(id).expect("the sequence is open"), &mut self.tree);
        if let Some(beams) = &sequence.beams {
            self.decoder.free_slot(beams.decoder_slot);
            let memory = if sequence.is_suspended() { Host } else { Device };
            tree.pool.give_to(memory, &beams.blocks().collect::<Vec<_>>());
        }
        sequence.locked_aux_blocks().for_each(|aux| tree.unlock_aux(aux, sequence.lock_kind()));
        tree.release(sequence.lock, sequence.lock_kind(), &sequence.retention_map);
    }

    /// Inserts a closing sequence's partial block into the tree, if it is on the device, or frees
    /// it.
    fn publish_partial(&mut self, id: SequenceId) {
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        // The last fork that holds a partial block becomes its owner.
        let is_last = |&mut node: &mut _| {
            let node = &tree[node];
            !node.public && node.memory == Device && (node.pins, node.swap_locks) == (1, 0)
        };
        if sequence.location == Location::Device
            && let Some(node) = sequence.lock.borrowed.take_if(is_last)
        {
            sequence.extend_tables(&tree.group_blocks(node).collect::<Vec<_>>());
            tree.detach_blocks(node);
            tree.unlock(node, LockKind::Pin);
        }
        let (prefix_node, end, index) =
            (sequence.lock.prefix_node, sequence.computed, sequence.shared_blocks);
        if sequence.tables[0].len() == index {
            return;
        }
        let mut published = 0;
        if self.config.partial_reuse && sequence.partial_reuse && !sequence.is_tainted {
            let node =
                tree.publish_partial(prefix_node, sequence.block_source(end, tree.layout.full));
            (sequence.lock.prefix_node, published) = (node, tree.layout.full);
            // The window blocks are valid for the node only if it ends exactly where the sequence
            // does.
            if tree[node].end() == end {
                self.attach_window_blocks(id, node, index..index + 1);
            }
        }
        let rest = &self.sequences[id].tables[published..];
        rest.iter().for_each(|table| self.tree.pool.give(&table[index..]));
    }
}
