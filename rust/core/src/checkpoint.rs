//! Checkpoints: the positions at which later prompts are likely to resume.
//!
//! The window blocks and the snapshot that a checkpoint needs are evicted after the others. A
//! conversation resumes from its latest turn only, so each turn's checkpoints *supersede* those of
//! the turns before it. Otherwise one busy conversation would fill the state slots with its past.

use crate::Config;
use crate::aux_blocks::AuxId;

/// A chat's next turn may leave out so many of a prompt's last tokens, which open the answer.
pub(crate) const HEADER_TOKENS: usize = 8;

/// A long prefill has a further checkpoint, this fraction of its length before its end. A prompt
/// whose last part changes then loses that fraction, instead of everything.
const TAIL_DIVISOR: usize = 16;

/// With recurrent layers that checkpoint takes a step, which only a prefill this long is worth.
const LONG_PREFILL_TOKENS: usize = 4096;

/// The kinds of checkpoint, by how long they last. An aux block has the highest that needs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Checkpoint {
    #[default]
    None,
    /// The end of a turn. It lasts until another sequence has got past it.
    Turn,
    /// A position from which a later turn may rewrite the history, as a chat template does when it
    /// drops reasoning. It outlasts turns that only append, until one that rewrites gets past it.
    Rewrite,
    /// The end of a prefix that several prompts share, or that the caller retains.
    Shared,
}

/// What a prompt finds in the tree when its sequence opens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PromptMatch {
    /// The length of its prefix hit.
    pub resumed: usize,
    /// The checkpoint that was there.
    pub checkpoint: Checkpoint,
    /// The number of its tokens that the tree has.
    pub matched: usize,
    /// How many cached prompts go on differently from there. More than two are not counted.
    pub branches: usize,
}

impl PromptMatch {
    /// Whether the hit ends about where the match does, so that a further checkpoint gains nothing.
    pub fn hit_reaches_match(&self, tokens_per_block: usize) -> bool {
        self.resumed > 0 && self.matched < self.resumed + 2 * tokens_per_block
    }

    /// Whether the prompt replaces the rest of an earlier turn, which nobody will then resume.
    pub fn replaces_branch(&self, tokens_per_block: usize) -> bool {
        match self.checkpoint {
            Checkpoint::Turn => self.branches == 1 && self.hit_reaches_match(tokens_per_block),
            Checkpoint::Rewrite => self.branches == 1,
            Checkpoint::None | Checkpoint::Shared => false,
        }
    }
}

/// The checkpoints of one sequence. A position of 0 stands for none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Checkpoints {
    /// The length of the sequence's own prefix hit.
    pub resumed: usize,
    /// Whether its prompt only adds to an earlier turn.
    pub appends: bool,
    /// Whether its prompt differs from a single earlier one before that one's last few tokens.
    pub rewrites: bool,
    /// The position at which its prompt branches from the tree.
    pub branch: usize,
    pub branch_kind: Checkpoint,
    /// The end of its prompt's range with the highest retention priority.
    pub claimed: usize,
    /// The position from which the caller expects a later turn to rewrite the prompt.
    pub rewrite_point: usize,
    /// The position before the last part of a long prefill.
    pub before_tail: usize,
    pub prompt_tokens: usize,
    /// The snapshot on its last block boundary, which is a checkpoint only until there is a later
    /// one.
    pub rolling: AuxId,
    /// A snapshot inside its own partial block, which is attached to no node yet.
    pub unattached: AuxId,
}

impl Checkpoints {
    pub fn new(
        prompt_match: PromptMatch,
        prompt_tokens: usize,
        claimed: usize,
        config: &Config,
    ) -> Self {
        let (block, prefill) = (config.tokens_per_block, prompt_tokens - prompt_match.resumed);
        let long = if config.state_slots > 0 { LONG_PREFILL_TOKENS } else { TAIL_DIVISOR * block };
        let hit_reaches_match = prompt_match.hit_reaches_match(block);
        let appends = hit_reaches_match
            && (prompt_match.branches == 0
                || (prompt_match.branches == 1 && prompt_match.checkpoint == Checkpoint::Turn));
        let resumes_turn = appends || (hit_reaches_match && prompt_match.replaces_branch(block));
        let branch_kind = match prompt_match.branches {
            2.. => Checkpoint::Shared,
            _ if !resumes_turn => Checkpoint::Rewrite,
            // Windows overlap, so a hit inside one does not show that a turn had ended there.
            1 if config.state_slots == 0 => Checkpoint::Turn,
            _ => Checkpoint::None,
        };
        Self {
            resumed: prompt_match.resumed,
            appends,
            rewrites: prompt_match.branches == 1 && !appends,
            branch: prompt_match.matched.min(prompt_tokens - 1),
            branch_kind,
            claimed,
            before_tail: if prefill >= long { prompt_tokens - prefill / TAIL_DIVISOR } else { 0 },
            prompt_tokens,
            ..Self::default()
        }
    }

    /// The positions in the prompt up to which later prompts are likely to agree with it.
    pub fn in_prompt(&self, tokens_per_block: usize) -> impl Iterator<Item = (usize, Checkpoint)> {
        let (last, prompt_end) = (self.prompt_tokens.saturating_sub(1), self.prompt_end());
        let positions = [
            (self.branch, self.branch_kind),
            (self.claimed, Checkpoint::Shared),
            (self.rewrite_point, Checkpoint::Rewrite),
            (self.before_tail, Checkpoint::Turn),
            (before_header(last, tokens_per_block), prompt_end),
            // This one serves the same prompt again, which is rare later in a conversation.
            (if self.resumed == 0 { last } else { 0 }, prompt_end),
        ];
        positions.into_iter().filter(|&(position, kind)| position > 0 && kind != Checkpoint::None)
    }

    /// The kind of checkpoint at the prompt's end. Tool results are appended to a history, whereas
    /// the answers that follow a user's message are rewritten once the user speaks again.
    pub fn prompt_end(&self) -> Checkpoint {
        let is_rewritten_earlier = (1..self.resumed).contains(&self.rewrite_point);
        if self.appends || is_rewritten_earlier { Checkpoint::Turn } else { Checkpoint::Rewrite }
    }

    /// For each position in the prompt, the last block boundary that a prompt could resume at.
    pub fn boundaries(&self, tokens_per_block: usize) -> impl Iterator<Item = (usize, Checkpoint)> {
        self.in_prompt(tokens_per_block)
            .map(move |(position, kind)| (position - position % tokens_per_block, kind))
    }
}

/// The last position that the next turn agrees with if it rewrites the few tokens before `end`.
pub(crate) fn before_header(end: usize, tokens_per_block: usize) -> usize {
    end.saturating_sub(HEADER_TOKENS.min(tokens_per_block / 2))
}
