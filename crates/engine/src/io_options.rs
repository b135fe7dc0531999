//! Per-operation I/O policy.

/// How an operation treats blocking, caches and missing blocks. Use one of the four constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IoOptions {
    /// If false, the operation fails with `Error::WouldBlock` instead of waiting for the device or a lock.
    pub(crate) may_block: bool,
    /// A client waits for the operation. This enables keystream precomputation for reads, and
    /// page-cache eviction for sequential writes.
    pub(crate) is_foreground: bool,
    /// Blocks past the end of a truncated image read as zeros, and so as corrupt, instead of failing.
    pub(crate) tolerates_truncation: bool,
    /// An unreadable inner node or record is a result instead of an error. This is safe only for a
    /// caller that does not rewrite that metadata.
    pub(crate) tolerates_unreadable_metadata: bool,
    /// Leaves bypass the node cache and mirrors are always read. The caller reports the bad copies.
    pub(crate) checks_all_copies: bool,
}

impl IoOptions {
    /// A client request that may wait.
    pub const BLOCKING: Self = Self {
        may_block: true,
        is_foreground: true,
        tolerates_truncation: false,
        tolerates_unreadable_metadata: false,
        checks_all_copies: false,
    };
    /// A client request on a thread that must not wait.
    pub const NONBLOCKING: Self = Self { may_block: false, ..Self::BLOCKING };
    /// A checkpoint or background task, which must make progress on a truncated image.
    pub const BACKGROUND: Self =
        Self { is_foreground: false, tolerates_truncation: true, ..Self::BLOCKING };
    /// A read-only pass that checks what the storage holds.
    pub const VERIFY: Self =
        Self { tolerates_unreadable_metadata: true, checks_all_copies: true, ..Self::BACKGROUND };
}
