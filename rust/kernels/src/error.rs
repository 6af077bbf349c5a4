//! The one way in which a kernel call fails.

/// An argument that the kernels refuse. Nothing has been written.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidArgument(pub(crate) String);

pub(crate) type Result<T> = std::result::Result<T, InvalidArgument>;

/// Returns an [`InvalidArgument`] with the formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::InvalidArgument(format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// `value` as an index into `count` things, each called `what`.
#[inline]
pub(crate) fn index(what: &str, value: impl Into<i64>, count: usize) -> Result<usize> {
    let value = value.into();
    let index = usize::try_from(value).unwrap_or(usize::MAX);
    require!(index < count, "{what} {value} is out of range: there are {count}");
    Ok(index)
}
