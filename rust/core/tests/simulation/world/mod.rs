//! One cache, its memory and its model, and the calls that can be made on them.

mod steps;
mod tiers;

use std::collections::BTreeMap;

use fastrand::Rng;
use kvgrove_core::{
    Cache, Claim, Config, ConversationId, DEFAULT_PRIORITY, Error, Eviction, LayerKind, Media,
    Prompt, Retention, StepPart, SubscriberId, Token, TokenRange, Unused, Window,
};

use crate::memory::Memory;
use crate::mirror::Mirror;
use crate::model::{Beam, Prefixes, Sequence};

/// How often each case worth reaching was reached.
pub type Coverage = BTreeMap<&'static str, usize>;

const AMPLE_BLOCKS: usize = 2500;
const MAX_DURATION_S: f64 = 50.0;

pub struct World<'a> {
    rng: Rng,
    config: Config,
    cache: Cache,
    memory: Memory,
    idle: Vec<Sequence>,
    steps: Vec<steps::Step>,
    /// The prefixes that must be cached if nothing was evicted, and the most that can be.
    published: Prefixes,
    computed: Prefixes,
    has_media: bool,
    has_ended_conversation: bool,
    weights: u32,
    now_s: f64,
    subscriber: Option<(SubscriberId, Mirror)>,
    coverage: &'a mut Coverage,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, coverage: &'a mut Coverage) -> Self {
        let mut rng = Rng::with_seed(seed);
        let tokens_per_block = [1, 2, 4, 4, 8, 32][rng.usize(..6)];
        let blocks = if rng.u8(..8) == 0 { AMPLE_BLOCKS } else { rng.usize(2..48) };
        let mut config = Config::new(blocks, tokens_per_block);
        let windows = [0, 0, 1, 2][rng.usize(..4)];
        config.groups = vec![LayerKind::Full; rng.usize(usize::from(windows == 0)..=2)];
        for _ in 0..windows {
            let size = rng.usize(1..=3 * tokens_per_block);
            let sink_tokens =
                rng.usize(..4 * tokens_per_block).saturating_sub(2 * tokens_per_block);
            let window = Window {
                size,
                sink_tokens,
                is_chunked: sink_tokens == 0 && !size.is_multiple_of(3),
            };
            config.groups.extend(vec![LayerKind::Window(window); rng.usize(1..=2)]);
        }
        if rng.u8(..3) == 0 {
            (config.state_slots, config.host_state_slots) = (rng.usize(2..24), rng.usize(..12));
        }
        (config.reuse, config.partial_reuse) = (rng.u8(..6) > 0, rng.u8(..4) > 0);
        config.eviction = if rng.bool() { Eviction::Adaptive } else { Eviction::Lru };
        config.host_blocks = [0, rng.usize(1..16), rng.usize(16..96)][rng.usize(..3)];
        if blocks == AMPLE_BLOCKS && config.host_blocks > 0 {
            config.host_blocks = AMPLE_BLOCKS;
        }
        config.offload_min_priority = rng.u8(..3) * 20;
        config.store_min_priority = rng.bool().then(|| rng.u8(..3) * 20);
        Self {
            has_media: rng.bool(),
            has_ended_conversation: false,
            rng,
            cache: Cache::new(config.clone()).unwrap(),
            memory: Memory::new(&config),
            config,
            idle: Vec::new(),
            steps: Vec::new(),
            published: Prefixes::default(),
            computed: Prefixes::default(),
            weights: 0,
            now_s: 0.0,
            subscriber: None,
            coverage,
        }
    }

    /// Makes one random call, and checks all that can be checked after it.
    pub fn act(&mut self) {
        self.rng.shuffle(&mut self.idle);
        self.rng.shuffle(&mut self.steps);
        match self.rng.u8(..138) {
            0..12 if self.idle.len() < 5 => self.open(),
            0..22 => self.close(),
            22..50 => self.prepare(),
            50..76 => self.commit(),
            76..81 => self.abort(),
            81..83 => self.close_in_step(),
            83..99 => self.edit(),
            99..104 => self.retain_or_evict(),
            104 => self.resubscribe(),
            105..129 => self.move_blocks(),
            129..137 => self.run_ahead(),
            _ if self.rng.bool() => self.reset(),
            _ => {}
        }
        self.now_s += 1.0;
        self.cache.set_time(self.now_s).unwrap();
        self.cache.check_invariants();
        self.check_mirror();
        let (stats, groups) = (self.cache.stats(), self.cache.group_stats());
        assert_eq!(stats.live_blocks, groups.iter().map(|group| group.live_blocks).sum());
        assert_eq!(stats.cached_blocks, groups.iter().map(|group| group.cached_blocks).sum());
        let host = &stats.host;
        let unheld =
            stats.free_blocks + stats.cached_blocks + host.free_blocks + host.cached_blocks;
        let has_unused =
            |blocks| self.cache.has_unused(blocks, 0, Unused { since: u64::MAX, priority: 100 });
        assert!(has_unused(unheld) && !has_unused(unheld + 1));
        for sequence in &self.idle {
            let actual = self.cache.sequence(sequence.id).unwrap();
            assert_eq!(actual.known_tokens(), sequence.beams[0].tokens.len());
            assert_eq!(actual.computed_tokens(), sequence.computed());
            assert_eq!(actual.width(), sequence.beams.len());
            assert_eq!(self.cache.headroom(&[StepPart::new(sequence.id)]).is_err(), sequence.ended);
        }
    }

    pub fn finish(mut self) {
        while !self.steps.is_empty() {
            self.abort();
        }
        (0..self.idle.len()).for_each(|_| self.close());
        self.cache.check_invariants();
        let stats = self.cache.stats();
        assert_eq!([stats.live_blocks, stats.host.live_blocks, stats.slots.live], [0; 3]);
        assert!(self.config.reuse || stats.cached_blocks + stats.host.cached_blocks == 0);
        assert_eq!(self.cache.decoder_state().bytes(), 0);
        self.cache.set_time(self.now_s + MAX_DURATION_S).unwrap();
        let mut priorities =
            (0..=stats.total_blocks as u32).map(|block| self.cache.priority(block));
        let is_unclaimed =
            |priority| priority == DEFAULT_PRIORITY || priority == 0 && self.has_ended_conversation;
        assert!(priorities.all(is_unclaimed), "no claim is held for ever");
    }

    fn resubscribe(&mut self) {
        match self.subscriber.take() {
            Some((id, _)) => self.cache.unsubscribe(id),
            None => {
                self.subscriber = Some((self.cache.subscribe(10_000).unwrap(), Mirror::default()))
            }
        }
    }

    fn check_mirror(&mut self) {
        let Some((id, mirror)) = &mut self.subscriber else { return };
        let (tokens_per_block, mut actual) = (self.config.tokens_per_block, Mirror::default());
        while let Some(event) = self.cache.next_event(*id) {
            mirror.apply(event, tokens_per_block);
        }
        let snapshot = self.cache.snapshot(*id).unwrap();
        snapshot.into_iter().for_each(|event| actual.apply(event, tokens_per_block));
        assert_eq!(*mirror, actual);
    }

    /// Replaces the claims on a prefix, ends its conversation, or evicts it.
    fn retain_or_evict(&mut self) {
        let (_, prefix) = self.prompt();
        let start = self.rng.usize(..2 * prefix.tokens.len()).saturating_sub(prefix.tokens.len());
        if let Some(conversation) = prefix.conversation {
            self.cache.end_conversation(conversation);
            self.has_ended_conversation = true;
        } else if self.rng.u8(..3) > 0 {
            self.cache.retain(&prefix, start).unwrap();
        } else if self.cache.evict(&prefix, start).unwrap() > 0 {
            self.published = Prefixes::default();
        }
    }

    /// Returns a salt and a prompt with that salt. Half of the prompts make claims.
    fn prompt(&mut self) -> (u8, Prompt) {
        let (salt, tokens) = (self.rng.u8(..2), self.tokens(6 * self.config.tokens_per_block));
        let boundary = self.rng.usize(1..=tokens.len());
        let mut prompt = Prompt::new(tokens);
        prompt.scope.salt = (salt > 0).then(Vec::new);
        prompt.conversation = ConversationId::new(self.rng.u64(..6).saturating_sub(3));
        prompt.is_prefetch = self.rng.u8(..8) == 0;
        if self.rng.bool() {
            let mut claim = || {
                let (priority, duration_s) =
                    (self.rng.u8(..4) * 30, self.rng.f64() * MAX_DURATION_S);
                self.rng.bool().then_some(Claim { priority, duration_s })
            };
            let ranges = [(0, boundary), (boundary, usize::MAX)]
                .map(|(start, end)| claim().map(|claim| TokenRange { start, end, claim }));
            prompt.retention =
                Retention::new(ranges.into_iter().flatten().collect(), claim()).unwrap();
        }
        (salt, prompt)
    }

    /// Whether a group's query at one position reads another.
    fn sees(&self, group: usize, query: usize, key: usize) -> bool {
        match self.config.groups[group] {
            LayerKind::Window(Window { size, is_chunked: true, .. }) => key / size >= query / size,
            LayerKind::Window(window) => key + window.size > query || key < window.sink_tokens,
            _ => true,
        }
    }

    fn count(&mut self, event: &'static str, happened: bool) {
        *self.coverage.entry(event).or_default() += usize::from(happened);
    }

    /// Returns tokens that are mostly zeros, so that prompts have long prefixes in common.
    fn tokens(&mut self, most: usize) -> Vec<Token> {
        let rarity = 3 * self.config.tokens_per_block as u32;
        (0..self.rng.usize(1..=most))
            .map(|_| self.rng.u32(..rarity).saturating_sub(rarity - 3))
            .collect()
    }

    fn open(&mut self) {
        let (salt, mut prompt) = self.prompt();
        let (tokens, mut media) = (prompt.tokens.clone(), Vec::new());
        if self.has_media && tokens.len() > 3 && self.rng.bool() {
            let (start, shown) = (self.rng.usize(..3), self.rng.u8(1..4));
            prompt.media.push(Media { start, end: start + 2, digest: vec![shown] });
            media.resize(start, 0);
            media.push(shown.into());
        }
        prompt.max_reuse = self.rng.usize(..4 * tokens.len());
        let reusable = &tokens[..prompt.max_reuse.min(tokens.len() - 1)];
        let expected = self.cache.peek(&prompt).unwrap();
        let id = self.cache.open(prompt).unwrap();
        let hit = self.cache.sequence(id).unwrap().cached_tokens();

        assert_eq!(hit, expected.tokens);
        assert!(hit <= self.computed.longest(salt, reusable));
        let granularity = if self.config.partial_reuse { 1 } else { self.config.tokens_per_block };
        assert_eq!(hit % granularity, 0);
        if self.config.blocks == AMPLE_BLOCKS && self.cache.parts() == 1 && !self.has_media {
            assert!(hit >= self.published.longest(salt, reusable) / granularity * granularity);
        }
        self.count("hit", hit > 0);
        self.count(
            "window hit",
            (0..self.config.groups.len()).any(|group| !self.sees(group, hit, 0)),
        );
        self.count("state hit", hit > 0 && self.config.state_slots > 0);
        self.count("media hit", hit > media.len() && !media.is_empty());
        self.count("host hit", expected.host_tokens > 0);
        let beams = vec![Beam { tokens, values: Vec::new() }];
        let weights = self.weights;
        let (widened, ended, was_suspended, is_tainted) = Default::default();
        let mut sequence =
            Sequence { id, salt, media, weights, beams, widened, ended, was_suspended, is_tainted };
        sequence.compute(hit, weights);
        if self.rng.bool() {
            self.supply(&mut sequence);
        }
        self.idle.push(sequence);
    }

    /// Notes what an ordinary sequence has computed, of which the first `published` tokens count.
    fn publish(&mut self, sequence: &Sequence, published: usize) {
        if self.config.reuse
            && sequence.weights == self.weights
            && !sequence.widened
            && !sequence.is_tainted
        {
            let tokens = &sequence.beams[0].tokens;
            self.computed.insert(sequence.salt, &tokens[..sequence.computed()]);
            self.published.insert(sequence.salt, &tokens[..published]);
        }
    }

    fn publish_whole_blocks(&mut self, sequence: &Sequence) {
        let tokens_per_block = self.config.tokens_per_block;
        self.publish(sequence, sequence.computed() / tokens_per_block * tokens_per_block);
    }

    fn close(&mut self) {
        let Some(sequence) = self.idle.pop() else { return };
        self.cache.close(sequence.id);
        let stats = self.cache.stats();
        self.cache.close(sequence.id);
        assert_eq!(self.cache.stats(), stats);
        assert_eq!(self.cache.append(sequence.id, &[0]), Err(Error::Closed));
        // A partial block that forks share is published by the last of them.
        if self.idle.is_empty() && self.steps.is_empty() && !sequence.was_suspended {
            self.publish(&sequence, sequence.computed());
        }
    }

    /// Appends, rewinds or forks, or keeps one beam of a sequence that has widened.
    fn edit(&mut self) {
        let Some(mut sequence) = self.idle.pop_if(|sequence| !sequence.ended) else { return };
        let id = sequence.id;
        if sequence.widened {
            assert!(matches!(self.cache.fork(id), Err(Error::Invalid(_))));
            if self.rng.bool() && self.restore(&sequence) {
                self.keep_beam(&mut sequence);
            }
            return self.idle.push(sequence);
        }
        let beam = &mut sequence.beams[0];
        match self.rng.u8(..3) {
            0 => {
                let tokens = self.tokens(2 * self.config.tokens_per_block);
                self.cache.append(id, &tokens).unwrap();
                beam.tokens.extend(tokens);
            }
            1 => {
                let count =
                    self.rng.usize(..=beam.tokens.len().min(2 * self.config.tokens_per_block));
                self.cache.rewind(id, count).unwrap();
                beam.tokens.truncate(beam.tokens.len() - count);
                sequence.media.truncate(beam.tokens.len());
                beam.values.truncate(beam.tokens.len());
                let computed = self.cache.sequence(id).unwrap().computed_tokens();
                assert!(computed == beam.values.len() || self.cache.parts() > 1);
                self.count("roll back", computed < beam.values.len());
                beam.values.truncate(computed);
            }
            _ => self.idle.push(Sequence { id: self.cache.fork(id).unwrap(), ..sequence.clone() }),
        }
        self.idle.push(sequence);
    }

    fn keep_beam(&mut self, sequence: &mut Sequence) {
        let (beam, copied) = (self.rng.usize(..sequence.beams.len()), self.rng.u8(..5) > 0);
        self.memory.wait(self.cache.awaited_transfer(sequence.id));
        let copies = self.cache.begin_gather(sequence.id, beam).unwrap().concat();
        self.cache.check_invariants();
        self.count("gather", !copies.is_empty());
        if copied {
            self.memory.copy_slots(&copies);
        }
        self.cache.end_gather(sequence.id, copied).unwrap();
        sequence.beams = vec![sequence.beams.swap_remove(beam)];
        sequence.widened = false;
        if !copied {
            let computed = self.cache.sequence(sequence.id).unwrap().computed_tokens();
            sequence.beams[0].values.truncate(computed);
        }
        self.publish_whole_blocks(sequence);
    }

    fn reset(&mut self) {
        self.cache.reset((self.weights + 1).to_le_bytes().to_vec());
        assert_eq!(self.cache.stats().cached_blocks, 0);
        self.weights += 1;
        (self.published, self.computed) = Default::default();
    }
}
