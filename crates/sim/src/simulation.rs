//! The simulation loop of one volume: serve requests, inject faults, crash, change the image or
//! the counter offline, and recover.

use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use sluicebox_cipher::CipherId;
use sluicebox_volume::{
    Access, ConversionMode, Error, Event, FreshnessStatus, Geometry, Result, Volume,
};

use crate::backup_checker::BackupChecker;
use crate::client::Client;
use crate::disk::{Disk, HostSpace, Snapshot};
use crate::faults::Fault;
use crate::machine::Machine;
use crate::model::{MAIN_REGION, Model};
use crate::rng::SimRng;
use crate::stats::SimulationStats;
use crate::workload::{Features, HeaderChange, KEY_HOLDERS, Operation, Workload};

/// Runs one volume until it has had `power_cuts` power cuts, at random operations and mixed with
/// every other kind of fault.
pub fn simulate_random_faults(seed: u64, power_cuts: u64) -> SimulationStats {
    run_with_replay_hint(&format!("--seed {seed} --cuts {power_cuts}"), || {
        let (mut simulation, mut client) = Simulation::new(seed);
        while simulation.stats.power_cuts < power_cuts {
            client = simulation.run_crash_cycle(client);
        }
        simulation.finish(&client)
    })
}

/// Repeats a short run, with a power cut at each of its disk operations in turn. For every
/// `stride`th of those cuts, also repeats the recovery with a cut at each of its disk operations.
pub fn simulate_exhaustive_power_cuts(seed: u64, stride: u64) -> SimulationStats {
    const REQUEST_COUNT: usize = 30;
    let mut total = SimulationStats::default();
    let mut run_with_cuts = |cut_index, recovery_cut_index: Option<u64>| {
        let stats = run_with_replay_hint(&format!("--seed {seed} --everywhere {stride}"), || {
            let (mut simulation, client) = Simulation::new(seed);
            simulation.machine.faults.schedule(cut_index, Fault::Stop);
            simulation.serve_requests(&client, REQUEST_COUNT);
            simulation.run_scripted_header_changes(&client);
            simulation.close_volume(&client);
            if simulation.machine.faults.is_stopped() {
                simulation.cut_power();
            }
            let recovery_faults = recovery_cut_index.map(|index| (index, Fault::Stop));
            let client = simulation.reopen_volume(open_read_write, recovery_faults);
            simulation.finish(&client)
        });
        total += stats;
        stats
    };
    for cut_index in 0.. {
        if run_with_cuts(cut_index, None).power_cuts == 0 {
            break;
        }
        if cut_index.is_multiple_of(stride) {
            (0..).find(|&index| run_with_cuts(cut_index, Some(index)).recovery_power_cuts == 0);
        }
    }
    total
}

/// Calls `simulate`. If it panics, panics again with the command line that replays the failure.
/// `tests/planted-bugs` parses that message.
fn run_with_replay_hint(
    arguments: &str,
    simulate: impl FnOnce() -> SimulationStats,
) -> SimulationStats {
    panic::catch_unwind(AssertUnwindSafe(simulate)).unwrap_or_else(|_| {
        panic!("replay this failure with: cargo run --release -p sluicebox-sim -- {arguments}")
    })
}

/// A way to get a writable volume: [`open_read_write`] or [`Machine::adopt`].
type OpenFn = fn(&Machine) -> Result<Volume>;

fn open_read_write(machine: &Machine) -> Result<Volume> {
    machine.open(Access::ReadWrite)
}

struct Simulation {
    machine: Machine,
    rng: SimRng,
    workload: Workload,
    model: Arc<Mutex<Model>>,
    host_space: HostSpace,
    /// Whether a sector has been unreadable since the volume was opened.
    has_had_bad_sectors: bool,
    /// Whether write-back has failed since the volume was opened.
    has_lost_writes: bool,
    /// The counter of the second host, where the image currently is not.
    other_counter: Disk,
    /// Whether `other_counter` has been used with the image's current history.
    is_other_counter_initialized: bool,
    /// An earlier image to roll back to, and its model.
    saved_image: Option<(Snapshot, Model)>,
    backup_checker: BackupChecker,
    stats: SimulationStats,
}

impl Simulation {
    /// Formats a volume for `seed`, and returns a client of it.
    fn new(seed: u64) -> (Self, Client) {
        let mut rng = SimRng::seed_from_u64(seed);
        let workload = Workload::new(seed, &mut rng);
        let machine = Machine { cache_size: workload.cache_size, ..Machine::new(seed) };
        if !workload.has_fallocate {
            machine.image.disable_fallocate();
        }
        let volume = machine.format(&workload.options).expect("formatting failed");
        let other_counter = Disk::new(machine.faults.clone(), rng.random());
        let backup_checker = BackupChecker::new(&machine, rng.random());
        let simulation = Self {
            machine,
            rng,
            workload,
            model: Arc::default(),
            host_space: HostSpace::Available,
            has_had_bad_sectors: false,
            has_lost_writes: false,
            other_counter,
            is_other_counter_initialized: false,
            saved_image: None,
            backup_checker,
            stats: SimulationStats::default(),
        };
        let client = simulation.create_client(volume);
        (simulation, client)
    }

    fn create_client(&self, volume: Volume) -> Client {
        Client {
            volume: Arc::new(volume),
            model: self.model.clone(),
            image: self.machine.image.clone(),
            can_race_reads: !self.workload.uses_expanding_cipher(),
        }
    }

    /// Runs the final checks, and returns the statistics.
    fn finish(self, client: &Client) -> SimulationStats {
        client.check_consistency();
        self.check_old_ciphertext_erased();
        SimulationStats {
            keystreams: self.machine.platform.keystream_count(),
            io_errors: self.machine.faults.error_count(),
            ..self.stats
        }
    }

    /// Serves requests until the server crashes or closes the volume, and reopens the volume.
    fn run_crash_cycle(&mut self, client: Client) -> Client {
        if self.rng.random_bool(0.25) {
            self.serve_with_storage_fault(&client);
        }
        if self.rng.random_bool(0.1) {
            self.run_backup(&client);
        }
        let max_operations = 1 << self.rng.random_range(3..9);
        self.machine.faults.schedule(self.rng.random_range(0..max_operations), Fault::Stop);
        let request_count =
            if self.rng.random_bool(0.2) { self.rng.random_range(0..10) } else { usize::MAX };
        self.serve_requests(&client, request_count);
        let is_closed = self.close_volume(&client);
        drop(client);

        let is_killed = self.rng.random_bool(0.1);
        let open = if is_killed {
            self.stats.process_kills += 1;
            self.machine.faults.clear();
            open_read_write
        } else {
            self.cut_power();
            self.apply_offline_change(is_closed)
        };
        let mut recovery_faults = Vec::new();
        while self.rng.random_bool(0.35) {
            let fault = if self.rng.random_bool(0.85) { Fault::Stop } else { Fault::Error };
            recovery_faults.push((self.rng.random_range(0..100), fault));
        }
        let client = self.reopen_volume(open, recovery_faults);
        if self.rng.random_bool(0.1) {
            client.check_consistency();
            self.check_old_ciphertext_erased();
        }
        client
    }

    /// Makes a fixed list of header changes, and runs the background tasks after each one.
    fn run_scripted_header_changes(&mut self, client: &Client) {
        let (chacha, aegis) = (CipherId::CHACHA20_POLY1305, CipherId::AEGIS_256X);
        let changes = match self.workload.features {
            Features::DataOnly => vec![],
            Features::CipherSwitches => {
                vec![HeaderChange::SwitchCipher(MAIN_REGION, chacha, ConversionMode::All)]
            }
            Features::All => vec![
                HeaderChange::ToggleMirror(MAIN_REGION, chacha, aegis),
                HeaderChange::Grow(MAIN_REGION, self.workload.main_region_max_size),
                HeaderChange::DestroyMirrorKeys,
            ],
        };
        for operation in changes
            .into_iter()
            .flat_map(|change| [Operation::ChangeHeader(change), Operation::BackgroundSteps(100)])
        {
            if let Err(error) = client.execute_operation(operation, 0, &self.machine) {
                return assert!(
                    self.machine.faults.is_stopped(),
                    "a header change failed without an injected fault: {error}"
                );
            }
        }
    }

    /// Runs a backup with requests between its steps, and a fault that may be due before it ends.
    fn run_backup(&mut self, client: &Client) {
        let fault = if self.rng.random_bool(0.7) { Fault::Stop } else { Fault::Error };
        self.machine.faults.schedule(self.rng.random_range(0..600), fault);
        let error_count = self.machine.faults.error_count();
        let result = self.backup_checker.begin_backup(&client.volume).and_then(|mut backup| {
            while backup.step()? {
                let had_backup_point =
                    mem::replace(&mut self.workload.must_not_block, backup.is_in_final_round());
                if !had_backup_point && backup.is_in_final_round() {
                    self.workload.update_areas(&client.volume);
                    self.backup_checker
                        .record_backup_point(&self.model.lock(), &self.workload.areas);
                }
                let request_count = self.rng.random_range(0..3);
                self.serve_requests(client, request_count);
            }
            self.backup_checker.finish_backup(backup)
        });
        self.workload.must_not_block = false;
        let had_fault = self.machine.faults.has_injected_since(error_count);
        match result {
            Ok(()) => self.stats.finished_backups += 1,
            Err(Error::Io(_) | Error::InBackup(_)) if had_fault => {
                self.stats.interrupted_backups += 1
            }
            Err(Error::Failed(_)) if client.volume.status().failure.is_some() => {}
            Err(Error::KeysChanged) => {}
            Err(error) => panic!("no injected fault explains this backup error: {error}"),
        }
    }

    /// Serves requests with a full host, a write-back error, bad sectors or one I/O error.
    fn serve_with_storage_fault(&mut self, client: &Client) {
        match self.rng.random_range(0..7) {
            0 => self.host_space = HostSpace::Full,
            1 => self.host_space = HostSpace::Unwritable,
            2 => {
                self.serve_requests(client, 3);
                self.machine.image.fail_writeback();
                self.has_lost_writes = true;
                self.stats.writeback_errors += 1;
            }
            3 | 4 => return self.serve_with_bad_sectors(client),
            _ => self.machine.faults.schedule(self.rng.random_range(0..60), Fault::Error),
        }
        self.machine.image.set_host_space(self.host_space);
        self.serve_requests(client, 20);
        self.host_space = HostSpace::Available;
        self.machine.image.set_host_space(self.host_space);
    }

    /// Serves requests while random sectors are unreadable. The sectors then become readable
    /// again, so no data may be lost, even if a checkpoint or a background task failed on them.
    fn serve_with_bad_sectors(&mut self, client: &Client) {
        let probability = [0.003, 0.03, 0.2][self.rng.random_range(0..3)];
        self.has_had_bad_sectors = true;
        for _ in 0..3 {
            self.machine.image.mark_random_blocks_unreadable(probability, 0..Geometry::HEADER_END);
            self.serve_requests(client, 12);
        }
        self.machine.image.restore_readability();
    }

    /// Issues up to `request_count` requests, and stops early if the server stops or the volume
    /// fails. Checks that an injected fault explains each error.
    fn serve_requests(&mut self, client: &Client, request_count: usize) {
        let events = client.volume.subscribe();
        for _ in 0..request_count {
            if self.machine.faults.is_stopped() {
                return;
            }
            if client.volume.status().failure.is_some() {
                assert!(
                    client.flush().is_err() && client.volume.write(0, &mut [1]).is_err(),
                    "a flush or a write succeeded after a failed sync"
                );
                return;
            }
            self.workload.update_areas(&client.volume);
            let operation = self.workload.generate_operation(&mut self.rng);
            let may_write_header =
                matches!(operation, Operation::BackgroundSteps(_) | Operation::ChangeHeader(_));
            let may_allocate = match operation {
                Operation::Write(_) | Operation::Zero { provision: true, .. } => true,
                Operation::Zero { .. } => self.workload.features != Features::DataOnly,
                _ => may_write_header,
            };
            self.stats.header_changes += u64::from(matches!(operation, Operation::ChangeHeader(_)));
            let error_count = self.machine.faults.error_count();
            self.stats.requests += 1;
            let result = client.execute_operation(operation, self.stats.requests, &self.machine);
            let had_fault = self.machine.faults.has_injected_since(error_count);
            let host_space = self.host_space;
            match result {
                Ok(()) => {}
                Err(Error::Io(_) | Error::Failed(_) | Error::Unreadable(_)) if had_fault => {}
                Err(Error::NoSpace | Error::Failed(_)) if self.has_lost_writes => {}
                // A background task reports a skipped nugget at the end of its pass, when the
                // sector may be readable again.
                Err(Error::Unreadable(_)) if self.has_had_bad_sectors => {
                    self.stats.bad_sector_errors += 1;
                }
                Err(Error::NoSpace)
                    if host_space == HostSpace::Unwritable
                        || (host_space == HostSpace::Full && may_allocate) =>
                {
                    self.stats.no_space_errors += 1;
                }
                // A preallocated image cannot grow on a full host.
                Err(Error::Invalid(_))
                    if host_space != HostSpace::Available && may_write_header => {}
                // A failed header write counts as a failed sync.
                Err(Error::Failed(_))
                    if host_space == HostSpace::Unwritable && may_write_header => {}
                Err(error) => panic!("no injected fault explains this request error: {error}"),
            }
            events.try_iter().for_each(|event| self.check_event(&event, client));
            let integrity_errors = client.volume.status().integrity_errors;
            assert_eq!(integrity_errors, 0, "an intact volume reports integrity errors");
        }
    }

    /// Checks that the image contains no ciphertext from before the last acknowledged rekey.
    fn check_old_ciphertext_erased(&self) {
        let (sequence, image) =
            (self.model.lock().rekey_seal_sequence, self.machine.image.snapshot());
        let ciphers = self.machine.platform.find_ciphers_sealed_before(sequence, &image);
        assert!(ciphers.is_empty(), "ciphertext of {ciphers:?} from before the rekey remains");
    }

    /// Counts a finished background task, and checks that it left no old ciphertext.
    fn check_event(&mut self, event: &Event, client: &Client) {
        // The event may belong to an earlier rekey, which a new one had to finish first.
        if *event == Event::RekeyFinished && client.volume.status().rekey.is_none() {
            self.stats.finished_rekeys += 1;
            self.check_old_ciphertext_erased();
        }
        self.stats.finished_conversions +=
            u64::from(matches!(event, Event::SwitchFinished { .. } | Event::MirrorBuilt { .. }));
        if let Event::SwitchFinished { cipher, .. } = event
            && self.workload.features == Features::CipherSwitches
        {
            let ciphers = self.machine.platform.find_ciphers(&self.machine.image.snapshot());
            assert!(
                ciphers.iter().all(|it| [*cipher, CipherId::auto()].contains(it)),
                "the image contains ciphertext of {ciphers:?} after a conversion to {cipher:?}"
            );
        }
    }

    /// Closes the volume. Returns whether that completed before the server stopped.
    fn close_volume(&self, client: &Client) -> bool {
        let sequence = self.model.lock().last_sequence();
        let is_closed = client.volume.close().is_ok() && !self.machine.faults.is_stopped();
        if is_closed {
            self.model.lock().record_flush(sequence);
        }
        is_closed
    }

    fn cut_power(&mut self) {
        self.stats.power_cuts += 1;
        self.backup_checker.cut_power();
        self.machine.cut_power();
    }

    /// With a probability of 20%, saves the image, rolls it back, deletes the counter, or moves
    /// the image to the other host. Returns the function that must then open the volume.
    fn apply_offline_change(&mut self, is_closed: bool) -> OpenFn {
        let expected_statuses: &[FreshnessStatus] = match self.rng.random_range(0..40) {
            0 => {
                self.saved_image = Some((self.machine.image.snapshot(), self.model.lock().clone()));
                return open_read_write;
            }
            1 if let Some((image, model)) = self.saved_image.clone() => {
                self.machine.image.restore(image);
                *self.model.lock() = model;
                self.other_counter.restore(Snapshot::default());
                self.is_other_counter_initialized = false;
                &[FreshnessStatus::RolledBack]
            }
            2 => {
                self.machine.counter.restore(Snapshot::default());
                &[FreshnessStatus::NoCounter]
            }
            3..8 => {
                mem::swap(&mut self.machine.counter, &mut self.other_counter);
                match (mem::replace(&mut self.is_other_counter_initialized, true), is_closed) {
                    (false, _) => &[FreshnessStatus::NoCounter],
                    (true, true) => {
                        self.model.lock().region_settings = None;
                        return open_read_write;
                    }
                    // The closing record may be durable although the close failed.
                    (true, false) => &[FreshnessStatus::InUseElsewhere, FreshnessStatus::Current],
                }
            }
            _ => return open_read_write,
        };
        // A mirror's key share is in the counter, so changing the counter can drop the mirror.
        self.model.lock().region_settings = None;
        self.check_adoption_report(expected_statuses, is_closed);
        self.stats.adoptions += 1;
        Machine::adopt
    }

    /// Checks that the image has one of `expected_statuses` and loses at most an unconfirmed
    /// commit. Unless it is current, also checks that a normal open fails and changes nothing.
    fn check_adoption_report(&self, expected_statuses: &[FreshnessStatus], is_closed: bool) {
        let take_snapshots = || (self.machine.image.snapshot(), self.machine.counter.snapshot());
        let before = take_snapshots();
        let report = self.machine.examine().expect("examining the image failed").report().clone();
        let may_lose_commit = !is_closed || expected_statuses == [FreshnessStatus::RolledBack];
        assert!(
            expected_statuses.contains(&report.freshness)
                && report.losses.iter().all(|loss| may_lose_commit && loss.contains("left out")),
            "the adoption report is {report:?}, expected one of {expected_statuses:?}"
        );
        if report.freshness != FreshnessStatus::Current {
            assert!(
                open_read_write(&self.machine).is_err(),
                "an image with status {:?} opened without adoption",
                report.freshness
            );
            self.machine.cut_power();
            assert!(before == take_snapshots(), "a refused open changed the image or the counter");
        }
    }

    /// Opens the volume with `open`, and checks its contents. Each of `faults` is scheduled for
    /// one attempt, until an attempt succeeds. If none does, a last attempt runs without a fault.
    fn reopen_volume(
        &mut self,
        open: OpenFn,
        faults: impl IntoIterator<Item = (u64, Fault)>,
    ) -> Client {
        let mut faults = faults.into_iter();
        let volume = loop {
            self.machine.faults.clear();
            let Some((operation_count, fault)) = faults.next() else {
                break open(&self.machine)
                    .unwrap_or_else(|error| panic!("recovery failed without a fault: {error}"));
            };
            self.machine.faults.schedule(operation_count, fault);
            match open(&self.machine) {
                _ if self.machine.faults.is_stopped() => {
                    self.stats.recovery_power_cuts += 1;
                    self.cut_power();
                }
                Ok(volume) => break volume,
                Err(
                    Error::Io(_)
                    | Error::Failed(_)
                    | Error::Counter(sluicebox_counter::Error::Io(_)),
                ) if fault == Fault::Error => {}
                Err(error) => {
                    panic!("fault {fault:?} does not explain this recovery error: {error}")
                }
            }
        };
        self.machine.faults.clear();
        (self.has_had_bad_sectors, self.has_lost_writes) = (false, false);
        let client = self.create_client(volume);
        self.backup_checker.check_backup(self.rng.random_bool(0.3));
        self.workload.update_areas(&client.volume);
        client.check_recovered_state(&self.workload.areas);
        if self.workload.features == Features::All {
            KEY_HOLDERS
                .iter()
                .for_each(|holder| holder.check_keyslot(&self.machine, &client.volume));
        }
        client
    }
}
