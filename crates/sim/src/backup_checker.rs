//! The backup destination of a simulated volume, and the contents that it may have.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use sluicebox_cipher::CipherId;
use sluicebox_volume::{Backup, BackupKind, Error, Result, Volume};

use crate::client::Client;
use crate::machine::Machine;
use crate::model::Model;

/// The contents of each workload area at one point in time.
type AreaContents = Vec<(Range<u64>, Vec<u8>)>;

pub struct BackupChecker {
    /// The machine whose image is the backup.
    machine: Machine,
    /// The contents of the last backup that is known to be complete.
    completed: Option<AreaContents>,
    /// The contents of the following backup, which may have completed before a fault.
    pending: Option<AreaContents>,
    /// Whether the backup is unchanged since the last check.
    is_checked: bool,
}

impl BackupChecker {
    pub fn new(source: &Machine, seed: u64) -> Self {
        let machine = source.create_backup_machine(seed);
        Self { machine, completed: None, pending: None, is_checked: true }
    }

    /// Starts an incremental backup of `volume` if possible, and otherwise a full one.
    pub fn begin_backup(&mut self, volume: &Volume) -> Result<Backup> {
        self.is_checked = false;
        let begin = |kind| volume.begin_backup(Arc::new(self.machine.image.clone()), kind);
        match self.completed.as_ref().map(|_| begin(BackupKind::Incremental)) {
            None | Some(Err(Error::KeysChanged)) => {
                // The `backup` command would write a new file.
                self.completed = None;
                self.machine.image.restore(Default::default());
                begin(BackupKind::Full)
            }
            Some(result) => result,
        }
    }

    /// Records the current contents of `areas` as those that the running backup must capture.
    pub fn record_backup_point(&mut self, model: &Model, areas: &[Range<u64>]) {
        let contents = areas.iter().map(|area| (area.clone(), model.read_latest(area)));
        self.pending = Some(contents.collect());
    }

    pub fn finish_backup(&mut self, backup: Backup) -> Result<()> {
        let report = backup.finish(&mut |_, _| ControlFlow::Continue(()))?;
        let corrupt_bytes = report.damage.corrupt.byte_count;
        assert_eq!(corrupt_bytes, 0, "a backup reports corruption in an intact volume: {report:?}");
        self.completed = self.pending.take();
        Ok(())
    }

    pub fn cut_power(&self) {
        self.machine.image.cut_power();
    }

    /// Checks that the backup equals either `pending` or `completed`. If `should_restore`, also
    /// checks that a copy of the backup can be adopted and written.
    pub fn check_backup(&mut self, should_restore: bool) {
        if std::mem::replace(&mut self.is_checked, true) {
            return;
        }
        let (pending, completed) = (self.pending.take(), self.completed.take());
        let volume = match self.machine.unlock().and_then(|image| image.open_without_counter()) {
            Ok(volume) => volume,
            Err(error) => {
                return assert!(completed.is_none(), "a completed backup does not open: {error}");
            }
        };
        let client = create_client(volume, &self.machine);
        let matching = pending.into_iter().chain(completed).find(|it| has_contents(&client, it));
        let contents =
            self.completed.insert(matching.expect("the backup matches no recorded backup point"));
        if should_restore {
            let copy = Machine { platform: self.machine.platform.clone(), ..Machine::new(0) };
            copy.image.restore(self.machine.image.snapshot());
            let client = create_client(copy.adopt().expect("adopting the backup failed"), &copy);
            // The write allocates an extent, so an incorrect free map would overwrite data.
            (client.volume.add_region("new", 512, CipherId::auto()))
                .and_then(|region| region.write(0, &mut [1; 512]))
                .expect("writing to the restored backup failed");
            client.check_consistency();
            assert!(has_contents(&client, contents), "the restored volume differs from its backup");
        }
    }
}

fn create_client(volume: Volume, machine: &Machine) -> Client {
    Client {
        volume: Arc::new(volume),
        model: Arc::default(),
        image: machine.image.clone(),
        can_race_reads: false,
    }
}

fn has_contents(client: &Client, contents: &AreaContents) -> bool {
    contents.iter().all(|(area, expected)| {
        let mut actual = vec![0; expected.len()];
        client.resolve_offset(area.start).is_some_and(|(region, offset)| {
            region.read(offset, &mut actual).is_ok() && actual == *expected
        })
    })
}
