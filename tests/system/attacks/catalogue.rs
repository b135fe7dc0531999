//! The attacks. Their expected results are the table in `docs/reference/security.md`.

use super::fixture::AttackFixture;
use super::history::History;
use super::mutations;

#[derive(Clone, Copy, PartialEq)]
pub enum Precondition {
    /// The volume was closed cleanly, and for an attack while serving has been opened again.
    AtRest,
    /// One flake has since been written and flushed twice. For an offline attack the server is killed.
    AfterTwoFlushes,
    /// Like `AtRest`, and the volume is then opened with the removed key.
    WithRemovedKey,
    /// Like `AtRest`, and the volume is then opened with `--counter`.
    WithCounterOption,
    /// Like `AtRest`, and the volume is then opened with `--uuid`.
    WithUuidOption,
}

pub struct Attack {
    pub name: &'static str,
    pub precondition: Precondition,
    pub is_applicable: fn(&History<'_>) -> bool,
    pub mutate: fn(&AttackFixture<'_>),
}

const fn define_attack(name: &'static str, mutate: fn(&AttackFixture<'_>)) -> Attack {
    Attack { name, precondition: Precondition::AtRest, is_applicable: |_| true, mutate }
}

impl Attack {
    /// A key is checked only at open, so a removed key has no effect on a running server.
    pub fn applies_while_serving(&self) -> bool {
        self.precondition != Precondition::WithRemovedKey
    }

    const fn after_two_flushes(self) -> Self {
        Self { precondition: Precondition::AfterTwoFlushes, ..self }
    }

    const fn with_removed_key(self) -> Self {
        Self { precondition: Precondition::WithRemovedKey, ..self }
    }

    const fn with_counter_option(self) -> Self {
        Self { precondition: Precondition::WithCounterOption, ..self }
    }

    const fn with_uuid_option(self) -> Self {
        Self { precondition: Precondition::WithUuidOption, ..self }
    }

    const fn requires(self, is_applicable: fn(&History<'_>) -> bool) -> Self {
        Self { is_applicable, ..self }
    }
}

const HAS_TWO_HEADERS: fn(&History<'_>) -> bool = |history| history.layout.headers.len() == 2;
const HAS_LEAVES: fn(&History<'_>) -> bool = |history| !history.layout.leaf_slots.is_empty();
const HAS_JOURNAL: fn(&History<'_>) -> bool = |history| history.layout.journal.is_some();
const HAS_RECORDS: fn(&History<'_>) -> bool = |history| history.layout.records.is_some();
const HAS_TREE: fn(&History<'_>) -> bool = |history| history.layout.nodes.is_some();
const HAS_COUNTER: fn(&History<'_>) -> bool = |history| history.identity.is_some();

#[rustfmt::skip]
pub const ATTACKS: &[Attack] = &[
    define_attack("Flip a flake", mutations::flip_flake),
    define_attack("Flip a journalled flake", mutations::flip_journalled_flake).after_two_flushes().requires(HAS_RECORDS),
    define_attack("Flip a leaf", mutations::flip_leaf).requires(HAS_LEAVES),
    define_attack("Flip every node, one copy", mutations::flip_first_nodes).requires(HAS_TREE),
    define_attack("Flip every node, both copies", mutations::flip_all_nodes).requires(HAS_TREE),
    define_attack("Flip the free map, both copies", mutations::flip_free_map).requires(HAS_TREE),
    define_attack("Flip the last record, one copy", mutations::flip_last_record_once).after_two_flushes().requires(HAS_RECORDS),
    define_attack("Flip the last record, both copies", mutations::flip_last_record).after_two_flushes().requires(HAS_RECORDS),
    define_attack("Flip an earlier record, both copies", mutations::flip_earlier_record).after_two_flushes().requires(HAS_RECORDS),
    define_attack("Flip the header, one copy", mutations::flip_first_header).requires(HAS_TWO_HEADERS),
    define_attack("Flip the header, every copy", mutations::flip_all_headers),
    define_attack("Flip the keyslot, fix checksums", mutations::flip_keyslot),

    define_attack("Swap two flakes", mutations::swap_flakes),
    define_attack("Swap two nuggets and their leaves", mutations::swap_nuggets),

    define_attack("Replay a flake", mutations::replay_flake),
    define_attack("Replay a flake and its leaf", mutations::replay_flake_and_leaf).requires(HAS_LEAVES),
    define_attack("Replay a journalled flake", mutations::replay_journalled_flake).after_two_flushes().requires(HAS_RECORDS),
    define_attack("Replay a checkpoint", mutations::replay_checkpoint).requires(HAS_TREE),
    define_attack("Replay the journal", mutations::replay_journal).requires(HAS_JOURNAL),
    define_attack("Replay the header, one copy", mutations::replay_first_header).requires(HAS_TWO_HEADERS),
    define_attack("Replay the header, every copy", mutations::replay_all_headers),
    define_attack("Replay a removed keyslot, one copy", mutations::replay_first_keyslot).with_removed_key().requires(HAS_TWO_HEADERS),
    define_attack("Replay a removed keyslot, every copy", mutations::replay_all_keyslots).with_removed_key(),
    define_attack("Replay the whole image", mutations::replay_image),
    define_attack("Roll back exactly one commit", mutations::roll_back_one_commit).after_two_flushes(),

    define_attack("Splice in a clone's nugget and leaf", mutations::splice_nugget_of_clone),
    define_attack("Splice in a clone's records", mutations::splice_records_of_clone).requires(HAS_RECORDS),
    define_attack("Put a clone in its place", mutations::substitute_clone),
    define_attack("Splice in another's nugget and leaf", mutations::splice_nugget_of_other),
    define_attack("Splice in another's header", mutations::splice_header_of_other),
    define_attack("Put another volume in its place", mutations::substitute_other),
    define_attack("Put another volume in its place, with --counter", mutations::substitute_other).with_counter_option().requires(HAS_COUNTER),
    define_attack("Put another volume in its place, with --uuid", mutations::substitute_other).with_uuid_option().requires(HAS_COUNTER),

    define_attack("Zero a flake", mutations::zero_flake),
    define_attack("Punch out a nugget and its leaf", mutations::punch_nugget),
    define_attack("Bring back a trimmed flake and leaf", mutations::replay_trimmed_flake),
    define_attack("Bring back a trimmed nugget and leaf", mutations::replay_trimmed_nugget),
    define_attack("Truncate after the first nugget", mutations::truncate),

    define_attack("Relabel a flake's cipher", mutations::relabel_flake).requires(HAS_TREE),
    define_attack("Relabel the header's, fix checksums", mutations::relabel_header),

    define_attack("Delete the counter", mutations::delete_counter).requires(HAS_COUNTER),
    define_attack("Flip a byte of the counter", mutations::flip_counter).requires(HAS_COUNTER),
    define_attack("Fill the counter with noise", mutations::randomize_counter).requires(HAS_COUNTER),
    define_attack("Swap in another volume's counter", mutations::swap_counter_with_other).requires(HAS_COUNTER),
    define_attack("Swap in a clone's counter", mutations::swap_counter_with_clone).requires(HAS_COUNTER),
    define_attack("Restore the counter", mutations::restore_counter).requires(HAS_COUNTER),
    define_attack("Restore the counter by one commit", mutations::restore_counter_by_one).after_two_flushes().requires(HAS_COUNTER),

    // A counter file cannot detect a rollback that includes the counter file.
    define_attack("Limit: restore image and counter", mutations::restore_image_and_counter).requires(HAS_COUNTER),
];
