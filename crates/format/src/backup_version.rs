//! The version of a volume that a backup holds.

use borsh::{BorshDeserialize, BorshSerialize};

/// The point in a volume's history at which a backup was taken. It is in the public header, so that
/// backups under different keys can be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct BackupVersion {
    /// The Unix time in seconds.
    pub time: u64,
    /// The sequence number of the volume's last commit at that time.
    pub sequence: u64,
}

impl BackupVersion {
    /// The version of a first backup until its commit.
    pub const UNFINISHED: Self = Self { time: 0, sequence: 0 };
}
