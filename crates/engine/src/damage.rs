//! The flakes that a read could not return, in one replica or in both.

use sluicebox_format::units::FlakeSet;

use crate::device::Defect;
use crate::events::EventBus;

/// The flakes of a nugget that a read could not return.
#[derive(Clone, Copy, Default)]
pub struct FailedFlakes {
    /// All failed flakes.
    pub all: FlakeSet,
    /// The subset that the storage cannot read. The others are corrupt.
    pub unreadable: FlakeSet,
}

impl FailedFlakes {
    pub(crate) fn add(&mut self, flakes: FlakeSet, defect: Defect) {
        self.all |= flakes;
        if defect == Defect::Unreadable {
            self.unreadable |= flakes;
        }
    }

    /// Returns the failures among `flakes`.
    pub fn restrict_to(self, flakes: FlakeSet) -> Self {
        Self { all: self.all & flakes, unreadable: self.unreadable & flakes }
    }

    /// Returns the corrupt flakes and then the unreadable ones, omitting an empty set.
    pub fn group_by_defect(self) -> impl Iterator<Item = (FlakeSet, Defect)> {
        [(self.all - self.unreadable, Defect::Corrupt), (self.unreadable, Defect::Unreadable)]
            .into_iter()
            .filter(|(flakes, _)| !flakes.is_empty())
    }

    /// Logs and counts each defect as a bad copy of `what`.
    pub fn report_bad_copies(self, events: &EventBus, what: &'static str) {
        self.group_by_defect().for_each(|(_, defect)| events.report_bad_copy(what, defect));
    }
}

/// The flakes that each replica of a set could not supply.
#[derive(Clone, Copy, Default)]
pub struct ReplicaDamage {
    /// The flakes that failed in the main replica.
    pub main: FlakeSet,
    /// The flakes that failed or are missing in the mirror. `None` if no mirror was read.
    pub mirror: Option<FlakeSet>,
    /// The flakes that are unreadable in at least one replica.
    pub unreadable: FlakeSet,
}

impl ReplicaDamage {
    /// The flakes that no replica supplied.
    pub fn lost_flakes(self) -> FailedFlakes {
        self.attach_defects(self.main & self.mirror.unwrap_or(FlakeSet::ALL))
    }

    /// The flakes that failed in one replica and that the other has.
    pub fn repairable_flakes(self) -> FailedFlakes {
        self.attach_defects((self.main | self.mirror.unwrap_or_default()) - self.lost_flakes().all)
    }

    fn attach_defects(self, flakes: FlakeSet) -> FailedFlakes {
        FailedFlakes { all: flakes, unreadable: self.unreadable & flakes }
    }
}
