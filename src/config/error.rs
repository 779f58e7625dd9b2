//! The errors of config loading and of single-value validators.

/// The rendered diagnostics of a failed load, with secrets redacted.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

/// The reason that a validator rejected a value. It never contains a secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(String);

impl InvalidValue {
    pub fn new(reason: impl ToString) -> Self {
        Self(reason.to_string())
    }
}

/// Builds an [`InvalidValue`] from `format!` arguments.
macro_rules! invalid {
    ($($argument:tt)*) => { $crate::config::InvalidValue::new(format!($($argument)*)) };
}
pub(super) use invalid;
