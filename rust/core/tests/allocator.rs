//! The allocator on real threads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvgrove_core::{Allocator, BlockId};

#[test]
fn runs_ascend_and_survive_being_freed() {
    let allocator = Allocator::new(8);
    let (mut first, mut second) = (Vec::new(), Vec::new());
    assert!(allocator.take(5, &mut first));
    assert_eq!(first, [1, 2, 3, 4, 5]);
    allocator.give(&first[1..4]);
    assert!(!allocator.take(7, &mut second) && !allocator.take(usize::MAX, &mut second));
    assert!(allocator.take(6, &mut second));
    assert_eq!(second, [2, 3, 4, 6, 7, 8]);
    assert_eq!(allocator.free(), 0);
}

#[test]
fn no_block_has_two_owners_under_contention() {
    const BLOCKS: usize = 64;
    let allocator = Allocator::new(BLOCKS);
    let owned = [const { AtomicBool::new(false) }; BLOCKS + 1];
    let mark = |blocks: &[BlockId], state| {
        for &block in blocks {
            assert_ne!(owned[block as usize].swap(state, Relaxed), state, "block {block}");
        }
    };
    let churn = |seed| {
        let (mut rng, mut held) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..200_000 {
            let before = held.len();
            if allocator.take(rng.usize(1..=12), &mut held) {
                mark(&held[before..], true);
            }
            rng.shuffle(&mut held);
            let freed = held.split_off(rng.usize(..=held.len()));
            mark(&freed, false);
            allocator.give(&freed);
        }
        held
    };
    let mut blocks: Vec<BlockId> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|seed| scope.spawn(move || churn(seed))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(allocator.take(allocator.free(), &mut blocks));
    blocks.sort_unstable();
    assert!(blocks.into_iter().eq(1..=BLOCKS as BlockId));
}
