//! The record of a failure after which a volume must not write.

use std::fmt::Display;
use std::sync::OnceLock;

/// Keeps the first failure of a volume's storage until the volume is reopened.
///
/// After a failed sync it is unknown which writes reached the device, and a second sync would
/// succeed without writing them again.
#[derive(Debug, Default)]
pub struct FailureLatch(OnceLock<String>);

impl FailureLatch {
    /// Stores and logs `cause`, unless an earlier cause is stored. Returns the stored cause.
    pub fn record_failure(&self, cause: impl Display) -> &str {
        self.0.get_or_init(|| {
            tracing::error!("{cause}; the volume takes no more writes until it is reopened");
            cause.to_string()
        })
    }

    /// The first cause that was recorded, if any.
    pub fn cause(&self) -> Option<&str> {
        self.0.get().map(String::as_str)
    }
}
