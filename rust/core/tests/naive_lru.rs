//! Hits and evictions, exactly, against a cache that keeps a flat list of blocks.

use kvgrove_core::{Cache, Config, Eviction, Next, Prompt, Token};

struct Block {
    salt: u8,
    /// The block's tokens, and all that come before them.
    prefix: Vec<Token>,
    used: usize,
}

struct Naive {
    blocks: Vec<Block>,
    capacity: usize,
    tokens_per_block: usize,
    now: usize,
}

impl Naive {
    /// Computes a prompt of whole blocks, and returns the tokens that hit.
    fn run(&mut self, salt: u8, prompt: &[Token]) -> usize {
        self.now += 1;
        let size = self.tokens_per_block;
        let known = |blocks: &[Block], end: usize| {
            blocks.iter().position(|block| block.salt == salt && block.prefix == prompt[..end])
        };
        let mut hit = 0;
        while let Some(index) =
            known(&self.blocks, hit + size).filter(|_| hit + size < prompt.len())
        {
            self.blocks[index].used = self.now;
            hit += size;
        }
        while self.blocks.len() + (prompt.len() - hit) / size > self.capacity {
            let order = |block: &Block| (block.used, usize::MAX - block.prefix.len());
            let oldest = (0..self.blocks.len()).min_by_key(|&index| order(&self.blocks[index]));
            self.blocks.swap_remove(oldest.unwrap());
        }
        for end in (hit + size..=prompt.len()).step_by(size) {
            match known(&self.blocks, end) {
                Some(index) => self.blocks[index].used = self.now,
                None => {
                    self.blocks.push(Block { salt, prefix: prompt[..end].to_vec(), used: self.now })
                }
            }
        }
        hit
    }
}

#[test]
fn lru_evicts_the_blocks_that_a_flat_list_would() {
    let (mut hits, mut misses) = (0, 0);
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (capacity, tokens_per_block) = (rng.usize(8..40), 1 << rng.u32(0..3));
        let mut config = Config::new(capacity, tokens_per_block);
        (config.partial_reuse, config.eviction) = (false, Eviction::Lru);
        let mut cache = Cache::new(config).unwrap();
        let mut naive = Naive { blocks: Vec::new(), capacity, tokens_per_block, now: 0 };
        for _ in 0..200 {
            let (salt, blocks) = (rng.u8(0..2), rng.usize(1..=8));
            let tokens: Vec<Token> =
                (0..blocks).flat_map(|_| vec![rng.u32(0..5) / 4; tokens_per_block]).collect();
            let mut prompt = Prompt::new(tokens.clone());
            prompt.scope.salt = Some(vec![salt]);

            let id = cache.open(prompt).unwrap();
            let hit = cache.sequence(id).unwrap().cached_tokens();
            let step = cache.prepare(&[id], None).unwrap().step;
            cache.commit(step, Next::Nothing).unwrap();
            cache.close(id);

            assert_eq!(hit, naive.run(salt, &tokens), "seed {seed}");
            assert_eq!(cache.stats().cached_blocks, naive.blocks.len(), "seed {seed}");
            (hits, misses) = (hits + hit, misses + tokens.len() - hit);
        }
    }
    assert!(hits > misses / 4 && misses > hits / 4, "the workload has both");
}

#[test]
fn a_tree_of_100_000_levels_is_walked_and_dropped_without_recursion() {
    const DEPTH: usize = 100_000;
    let mut cache = Cache::new(Config::new(DEPTH + 1, 1)).unwrap();
    let id = cache.open(Prompt::new(vec![7])).unwrap();
    for _ in 0..DEPTH {
        let step = cache.prepare(&[id], None).unwrap().step;
        cache.commit(step, Next::Tokens(&[7])).unwrap();
    }
    // Each rewind splits the last block off as a node of its own.
    (0..=DEPTH).for_each(|_| cache.rewind(id, 1).unwrap());
    cache.close(id);
    assert_eq!(cache.peek(&Prompt::new(vec![7; DEPTH + 1])).unwrap().tokens, DEPTH);
    cache.check_invariants();
}
