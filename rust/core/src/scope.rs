//! Whose K and V a prompt may share.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::eviction::Fingerprint;

/// Prompts of different scopes have nothing in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Scope {
    /// Keeps tenants apart.
    pub salt: Option<Vec<u8>>,
    /// Stands for the content of an adapter that changes K and V.
    pub adapter: Option<Vec<u8>>,
}

impl Scope {
    /// What the fingerprint of a prompt's first block is chained to. It is the same in every run.
    pub(crate) fn fingerprint(&self) -> Fingerprint {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self) as Fingerprint
    }
}
