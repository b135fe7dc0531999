//! The rollback decision of format version 1, as a pure function.

/// How an image relates to a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FreshnessStatus {
    /// The image has the counter's last commit, and any later use under another counter was closed.
    Current,
    /// There is no counter to compare the image with.
    NoCounter,
    /// The image has the counter's last commit, and later ones that the counter should have recorded.
    Ahead,
    /// The image was opened under another counter, and not closed there.
    InUseElsewhere,
    /// The image lacks the counter's last commit.
    RolledBack,
}

/// What the image and the counter say, under one copy of the header.
#[derive(Clone, Copy)]
pub enum Evidence {
    NoCounter,
    /// The header marks the image as a backup, which no counter has recorded.
    Backup,
    /// The header has none of the counter's keys. Whoever kept the keys from before a rekey can forge such an image.
    CounterKeyMissing,
    Comparable(Comparison),
}

/// One record of the image, relative to the record that the counter names.
#[derive(Clone, Copy, Default)]
pub struct RecordFacts {
    pub is_counter_record: bool,
    /// Its predecessor is the counter's record.
    pub follows_counter_record: bool,
    /// It follows the counter's record, and changes nothing but the header.
    pub is_header_only_successor: bool,
    pub is_under_this_counter: bool,
    /// Its predecessor was written under another counter than itself.
    pub has_counter_changed: bool,
    pub is_closed: bool,
    /// It is encrypted under a key that a rekey is replacing.
    pub has_previous_key: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Comparison {
    /// The counter's record is in the image, and no complete record starts after it.
    pub is_counter_record_last: bool,
    pub newest: RecordFacts,
    /// The header says that the volume left this counter at the counter's record.
    pub has_left_at_counter_record: bool,
    /// The counter key has changed since the volume left this counter.
    pub is_rekeyed_since_leaving: bool,
    /// The image reached a higher sequence number under this counter than the counter has.
    pub has_higher_sequence: bool,
    /// The predecessor of `newest`. Needed only if [`may_be_interrupted_return`](Self::may_be_interrupted_return).
    pub before_newest: Option<RecordFacts>,
    /// The chain from `newest` passes the position of the counter's record without meeting that record.
    /// Needed only if [`may_be_ahead`](Self::may_be_ahead).
    pub is_other_branch: bool,
}

/// The record that an open continues from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelectedRecord {
    CounterRecord,
    Newest,
    /// The newest record did not reach its commit point, and is discarded.
    BeforeNewest,
}

impl Comparison {
    /// A crash came between the sync of the newest record and the counter's write.
    fn is_one_past_counter(&self) -> bool {
        self.newest.is_under_this_counter && self.newest.follows_counter_record
    }

    /// The volume left this counter, and was last written under another.
    fn has_moved_away(&self) -> bool {
        self.has_left_at_counter_record && !self.newest.is_under_this_counter
    }

    /// Whether the newest record may be the first after the volume returned to this counter.
    pub fn may_be_interrupted_return(&self) -> bool {
        !self.is_counter_record_last
            && !self.is_one_past_counter()
            && self.has_left_at_counter_record
            && self.newest.is_under_this_counter
            && self.newest.has_counter_changed
    }

    /// Whether only `is_other_branch` separates `Ahead` from `RolledBack`.
    pub fn may_be_ahead(&self) -> bool {
        Self { is_other_branch: false, ..*self }.match_history().0 == FreshnessStatus::Ahead
    }

    /// Applies the first rule that matches, without regard to keys.
    fn match_history(&self) -> (FreshnessStatus, SelectedRecord) {
        use FreshnessStatus::{Ahead, Current, InUseElsewhere, RolledBack};
        if self.is_counter_record_last {
            (Current, SelectedRecord::CounterRecord)
        } else if self.is_one_past_counter() {
            (Current, SelectedRecord::Newest)
        } else if self.has_moved_away() {
            (if self.newest.is_closed { Current } else { InUseElsewhere }, SelectedRecord::Newest)
        } else if self.may_be_interrupted_return()
            && self.before_newest.is_some_and(|record| record.is_closed)
        {
            (Current, SelectedRecord::BeforeNewest)
        } else if self.has_higher_sequence && !self.is_other_branch {
            (Ahead, SelectedRecord::Newest)
        } else {
            (RolledBack, SelectedRecord::Newest)
        }
    }

    /// Whether the key of the `selected` record can be trusted.
    ///
    /// A user who is being removed can write records under the previous key. The last that the volume
    /// itself writes under it is the header update that begins the rekey.
    fn is_key_trusted(&self, status: FreshnessStatus, selected: SelectedRecord) -> bool {
        let record = match selected {
            SelectedRecord::CounterRecord => return true,
            SelectedRecord::Newest => self.newest,
            SelectedRecord::BeforeNewest => {
                self.before_newest.expect("`BeforeNewest` is selected only if it exists")
            }
        };
        if !record.has_previous_key || record.is_counter_record {
            true
        } else if status == FreshnessStatus::InUseElsewhere {
            // This counter knows nothing of a rekey that began after the volume left it.
            self.is_rekeyed_since_leaving
        } else {
            record.is_header_only_successor
        }
    }
}

/// Decides how the image relates to the counter, and which record it continues from.
pub fn classify_freshness(evidence: &Evidence) -> (FreshnessStatus, SelectedRecord) {
    match evidence {
        Evidence::NoCounter => (FreshnessStatus::NoCounter, SelectedRecord::Newest),
        Evidence::Backup | Evidence::CounterKeyMissing => {
            (FreshnessStatus::RolledBack, SelectedRecord::Newest)
        }
        Evidence::Comparable(comparison) => {
            let (status, selected) = comparison.match_history();
            (
                if comparison.is_key_trusted(status, selected) {
                    status
                } else {
                    FreshnessStatus::RolledBack
                },
                selected,
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::FreshnessStatus::{Ahead, Current, InUseElsewhere, NoCounter, RolledBack};
    use super::SelectedRecord::{BeforeNewest, CounterRecord, Newest};
    use super::*;

    /// Builds comparable evidence in which exactly the space-separated `facts` hold.
    fn parse_evidence(facts: &str) -> Evidence {
        let mut comparison = Comparison::default();
        for fact in facts.split_whitespace() {
            *match fact {
                "counter-record-last" => &mut comparison.is_counter_record_last,
                "left-here" => &mut comparison.has_left_at_counter_record,
                "rekeyed-since" => &mut comparison.is_rekeyed_since_leaving,
                "higher-sequence" => &mut comparison.has_higher_sequence,
                "other-branch" => &mut comparison.is_other_branch,
                "this-counter" => &mut comparison.newest.is_under_this_counter,
                "follows" => &mut comparison.newest.follows_counter_record,
                "header-only" => &mut comparison.newest.is_header_only_successor,
                "counter-changed" => &mut comparison.newest.has_counter_changed,
                "closed" => &mut comparison.newest.is_closed,
                "previous-key" => &mut comparison.newest.has_previous_key,
                "before-closed" => &mut comparison.before_newest.get_or_insert_default().is_closed,
                "before-previous-key" => {
                    &mut comparison.before_newest.get_or_insert_default().has_previous_key
                }
                _ => panic!("unknown fact {fact:?}"),
            } = true;
        }
        Evidence::Comparable(comparison)
    }

    #[test]
    fn evidence_without_a_usable_counter() {
        assert_eq!(classify_freshness(&Evidence::NoCounter), (NoCounter, Newest));
        assert_eq!(classify_freshness(&Evidence::Backup), (RolledBack, Newest));
        assert_eq!(classify_freshness(&Evidence::CounterKeyMissing), (RolledBack, Newest));
    }

    #[test]
    fn decision_table() {
        #[rustfmt::skip]
        let cases = [
            // One counter.
            ("close, or crash between commits",   "counter-record-last this-counter",                 Current,        CounterRecord),
            ("crash before the commit point",     "this-counter follows higher-sequence",             Current,        Newest),
            ("restored counter",                  "this-counter higher-sequence",                     Ahead,          Newest),
            ("restored image",                    "this-counter",                                     RolledBack,     Newest),
            ("longer fork of the image",          "this-counter higher-sequence other-branch",        RolledBack,     Newest),
            // Several counters.
            ("closed elsewhere",                  "left-here closed",                                 Current,        Newest),
            ("open elsewhere",                    "left-here",                                        InUseElsewhere, Newest),
            ("first record elsewhere",            "left-here follows counter-changed",                InUseElsewhere, Newest),
            ("left at an earlier commit",         "closed",                                           RolledBack,     Newest),
            ("successor under another counter",   "follows closed",                                   RolledBack,     Newest),
            ("left at a later commit",            "closed higher-sequence",                           Ahead,          Newest),
            ("crash on return",                   "left-here this-counter counter-changed before-closed higher-sequence", Current, BeforeNewest),
            ("return without a close",            "left-here this-counter counter-changed higher-sequence", Ahead,    Newest),
            ("counter restored after the return", "left-here this-counter before-closed higher-sequence",   Ahead,    Newest),
            // Records under a key that a rekey is replacing.
            ("named by the counter",              "previous-key counter-record-last",                 Current,        CounterRecord),
            ("crash as the rekey begins",         "previous-key this-counter follows header-only",    Current,        Newest),
            ("forged crash",                      "previous-key this-counter follows",                RolledBack,     Newest),
            ("forged restored counter",           "previous-key this-counter higher-sequence",        RolledBack,     Newest),
            ("forged close elsewhere",            "previous-key left-here closed rekeyed-since",      RolledBack,     Newest),
            ("forged open elsewhere",             "previous-key left-here",                           RolledBack,     Newest),
            ("rekey begun elsewhere",             "previous-key left-here rekeyed-since",             InUseElsewhere, Newest),
            ("forged close before a return",      "left-here this-counter counter-changed before-closed before-previous-key", RolledBack, BeforeNewest),
        ];
        for (name, facts, status, selected) in cases {
            assert_eq!(classify_freshness(&parse_evidence(facts)), (status, selected), "{name}");
        }
    }
}
