//! Event counts, which show that a simulation exercised each kind of fault.

use std::ops::AddAssign;

/// The number of times that each event occurred in one or more simulations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SimulationStats {
    /// All power cuts, including `recovery_power_cuts`.
    pub power_cuts: u64,
    /// Power cuts while the volume was being opened or adopted.
    pub recovery_power_cuts: u64,
    /// Kills of the server process, which the page cache survives.
    pub process_kills: u64,
    /// Injected failures of reads, writes, syncs and write-back.
    pub io_errors: u64,
    /// Write-back failures between two syncs.
    pub writeback_errors: u64,
    /// Requests that failed on a bad sector.
    pub bad_sector_errors: u64,
    /// Requests that failed because the host was full.
    pub no_space_errors: u64,
    /// Adoptions after an image restore, a move to another host or the loss of the counter.
    pub adoptions: u64,
    /// Requested changes of ciphers, mirrors, regions and keys.
    pub header_changes: u64,
    /// Cipher conversions and mirror builds that finished.
    pub finished_conversions: u64,
    /// Backups that finished.
    pub finished_backups: u64,
    /// Backups that a fault interrupted.
    pub interrupted_backups: u64,
    /// Rekeys that finished.
    pub finished_rekeys: u64,
    /// Requests of any kind.
    pub requests: u64,
    /// Distinct keystreams that the audit recorded.
    pub keystreams: u64,
}

impl AddAssign for SimulationStats {
    fn add_assign(&mut self, other: Self) {
        self.power_cuts += other.power_cuts;
        self.recovery_power_cuts += other.recovery_power_cuts;
        self.process_kills += other.process_kills;
        self.io_errors += other.io_errors;
        self.writeback_errors += other.writeback_errors;
        self.bad_sector_errors += other.bad_sector_errors;
        self.no_space_errors += other.no_space_errors;
        self.adoptions += other.adoptions;
        self.header_changes += other.header_changes;
        self.finished_conversions += other.finished_conversions;
        self.finished_backups += other.finished_backups;
        self.interrupted_backups += other.interrupted_backups;
        self.finished_rekeys += other.finished_rekeys;
        self.requests += other.requests;
        self.keystreams += other.keystreams;
    }
}
