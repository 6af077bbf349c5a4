//! Whose K and V a prompt may share.

/// Prompts of different scopes have nothing in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Scope {
    /// Keeps tenants apart.
    pub salt: Option<Vec<u8>>,
    /// Stands for the content of an adapter that changes K and V.
    pub adapter: Option<Vec<u8>>,
}
