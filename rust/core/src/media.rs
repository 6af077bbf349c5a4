//! Spans of a prompt whose K and V depend on more than their tokens, such as an image's.
//!
//! Inside the cache, the first token of such a span is replaced by a *media id*: a number above
//! every token id, which stands for that token, the span's length and its digest. Equal ids mean
//! equal media, with no hash in between, so the tree can treat them as ordinary tokens.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::require;
use crate::{MAX_TOKEN, Result, Token};

const FIRST_MEDIA_ID: Token = MAX_TOKEN + 1;

/// A span of a prompt that stands for an image or other media.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Media {
    /// The span's first position.
    pub start: usize,
    /// The position after the span's last.
    pub end: usize,
    /// A digest of the content.
    pub digest: Vec<u8>,
}

/// Returns an error if a span is empty, overlaps another, or lies outside a prompt of `tokens`
/// tokens.
pub(crate) fn validate(media: &[Media], tokens: usize) -> Result<()> {
    let mut spans: Vec<_> = media.iter().map(|span| (span.start, span.end)).collect();
    spans.sort_unstable();
    let mut boundary = 0;
    for (start, end) in spans {
        require!(start < end, "the media span from {start} to {end} is empty or reversed");
        require!(
            end <= tokens,
            "the media span from {start} to {end} lies outside the prompt of {tokens} tokens"
        );
        require!(
            start >= boundary,
            "the media span from {start} overlaps one that ends at {boundary}"
        );
        boundary = end;
    }
    Ok(())
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Item {
    pub token: Token,
    pub tokens: usize,
    pub digest: Vec<u8>,
}

#[derive(Debug, Default)]
pub(crate) struct MediaIds {
    items: Vec<Option<Arc<Item>>>,
    ids: HashMap<Arc<Item>, Token>,
    free: Vec<Token>,
    /// The number of ids that the last sweep left.
    swept: usize,
}

impl MediaIds {
    pub fn insert_ids(&mut self, tokens: &mut [Token], media: &[Media]) {
        for Media { start, end, digest } in media {
            let item = Item { token: tokens[*start], tokens: end - start, digest: digest.clone() };
            tokens[*start] = *self.ids.entry(Arc::new(item)).or_insert_with_key(|item| {
                let id = self.free.pop().unwrap_or(FIRST_MEDIA_ID + self.items.len() as Token);
                let index = (id - FIRST_MEDIA_ID) as usize;
                self.items.resize(self.items.len().max(index + 1), None);
                self.items[index] = Some(Arc::clone(item));
                id
            });
        }
    }

    /// The media that a token stands for, if it is a media id.
    pub fn item(&self, token: Token) -> Option<&Item> {
        self.items[token.checked_sub(FIRST_MEDIA_ID)? as usize].as_deref()
    }

    /// Puts the model's tokens in place of media ids, and returns the spans that those began.
    pub fn take_spans(&self, tokens: &mut [Token]) -> Vec<Media> {
        let take = |(start, token): (usize, &mut Token)| {
            let item = self.item(*token)?;
            *token = item.token;
            Some(Media { start, end: start + item.tokens, digest: item.digest.clone() })
        };
        tokens.iter_mut().enumerate().filter_map(take).collect()
    }

    /// The token that the model sees in place of a media id.
    pub fn plain(&self, token: Token) -> Token {
        self.item(token).map_or(token, |item| item.token)
    }

    /// Whether enough ids have been made to pay for a sweep over `blocks` blocks.
    pub fn is_due(&self, blocks: usize) -> bool {
        self.ids.len() > 2 * self.swept + blocks / 4
    }

    /// Forgets the ids that occur in none of these runs of tokens.
    pub fn sweep<'a>(&mut self, runs: impl Iterator<Item = &'a [Token]>) {
        let mut is_used = vec![false; self.items.len()];
        for index in runs.flatten().filter_map(|token| token.checked_sub(FIRST_MEDIA_ID)) {
            is_used[index as usize] = true;
        }
        for (_, id) in self.ids.extract_if(|_, id| !is_used[(*id - FIRST_MEDIA_ID) as usize]) {
            self.items[(id - FIRST_MEDIA_ID) as usize] = None;
            self.free.push(id);
        }
        // Ids order a node's children, so they must not depend on the hash map's order.
        self.free.sort_unstable();
        self.swept = self.ids.len();
    }
}
