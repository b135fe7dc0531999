//! Keyslots, region keys and erasure.

use std::mem;
use std::sync::Arc;

use sluicebox_sim::{Disk, Fault, KeyHolder, Machine, MockKeyWrapper, Snapshot};
use sluicebox_volume::{
    Access, ConversionMode, Error, HeaderSigningKey, Image, Kdf, NewKey, Result, Volume,
};

use crate::support::*;

const SECOND_OWNER: KeyHolder = KeyHolder { name: "colleague", region: None, is_recipient: false };
const TENANT: KeyHolder = KeyHolder { name: "tenant", region: Some("leased"), is_recipient: true };

fn open_as(holder: KeyHolder, machine: &Machine) -> Result<Volume> {
    holder.unlock(machine)?.open(machine.open_counter(), Access::ReadWrite)
}

/// Returns a volume with 1 in flake 0 of the first region, and 2 in flake 0 of the tenant's region.
fn create_shared_volume() -> (Machine, Volume) {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, flake_range(0), 1);
    fill_range(
        &volume.add_region("leased", NUGGET, parse_cipher("auto")).unwrap(),
        flake_range(0),
        2,
    );
    TENANT.toggle_keyslot(&volume).unwrap();
    volume.flush().unwrap();
    (machine, volume)
}

/// Cuts the power at each disk operation of `change` in turn, and once after it. `check` receives
/// whether `change` returned success.
fn cut_power_at_each_operation(
    prepare: impl Fn() -> (Machine, Volume),
    change: impl Fn(&Machine, Volume) -> Result<()>,
    check: impl Fn(&Machine, bool),
) {
    for operation_count in 0.. {
        let (machine, volume) = prepare();
        machine.faults.schedule(operation_count, Fault::Stop);
        let (is_done, is_cut) = (change(&machine, volume).is_ok(), machine.faults.is_stopped());
        machine.cut_power();
        check(&machine, is_done);
        if !is_cut {
            return assert!(is_done && operation_count > 2);
        }
    }
}

#[test]
fn key_works_after_a_power_cut_if_and_only_if_it_is_listed() {
    for is_adding in [true, false] {
        let prepare = || {
            let (machine, volume) = create_shared_volume();
            if !is_adding {
                SECOND_OWNER.toggle_keyslot(&volume).unwrap();
            }
            (machine, volume)
        };
        cut_power_at_each_operation(
            prepare,
            |_, volume| SECOND_OWNER.toggle_keyslot(&volume),
            |machine, is_done| {
                let key_works = match open_as(SECOND_OWNER, machine) {
                    Ok(_) => true,
                    Err(Error::WrongKey) => false,
                    Err(error) => panic!("unexpected error after a power cut: {error}"),
                };
                let volume = reopen_volume(machine);
                assert_eq!(SECOND_OWNER.is_listed(&volume), key_works);
                assert_eq!(volume.status().rekey_due, !is_adding && !key_works);
                assert!(!is_done || key_works == is_adding);
                assert_filled(&volume, flake_range(0), 1);
            },
        );
    }
}

#[test]
fn removed_keyslot_is_erased_from_the_image() {
    let (machine, volume) = create_shared_volume();
    let has_wrapped_key = || {
        let end = machine.read_geometry().unwrap().record_ring_bytes().start;
        read_image(&machine, 0..end).windows(7).any(|bytes| bytes == b"tenant:")
    };
    assert!(has_wrapped_key());
    TENANT.toggle_keyslot(&volume).unwrap();
    machine.cut_power();
    assert!(!has_wrapped_key());
}

#[test]
fn key_change_request_is_single_use_and_bound_to_its_operation_and_volume() {
    let (_machine, volume) = create_shared_volume();
    let key_manager = volume.key_manager().unwrap();
    let request =
        key_manager.add("late", None, NewKey::Recipient("late", &MockKeyWrapper)).unwrap();
    let stale = key_manager.remove("tenant").unwrap();
    assert!(create_volume(2 * NUGGET).1.change_keys(&request).is_err());
    assert!(volume.erase(&request).is_err());
    for other in
        [key_manager.erase().unwrap(), key_manager.rewrap(&MockKeyWrapper).unwrap(), Vec::new()]
    {
        assert!(volume.change_keys(&other).is_err());
    }
    volume.change_keys(&request).unwrap();
    volume.change_keys(&volume.key_manager().unwrap().remove("late").unwrap()).unwrap();
    assert!(volume.change_keys(&request).is_err() && volume.change_keys(&stale).is_err());
    assert_eq!(volume.keys().keyslots.len(), 2);
}

#[test]
fn keyslot_count_and_total_kdf_cost_are_limited() {
    let (machine, volume) = create_volume(NUGGET);
    let add = |label: &str, kdf| {
        let key = NewKey::Passphrase(label.as_bytes(), kdf);
        volume.change_keys(&volume.key_manager()?.add(label, None, key)?)
    };
    let error = add("costly", Kdf::new(1 << 30, 64).unwrap()).unwrap_err();
    assert!(error.to_string().contains("64 GiB"));
    let kdf = Machine::format_options(0).kdf;
    (2..64).for_each(|number| add(&number.to_string(), kdf).unwrap());
    SECOND_OWNER.toggle_keyslot(&volume).unwrap();
    assert!(add("one too many", kdf).unwrap_err().to_string().contains("at most 64"));
    assert_eq!(open_as(SECOND_OWNER, &machine).unwrap().keys().keyslots.len(), 64);
}

#[test]
fn region_key_opens_one_region_cannot_administer_and_preserves_other_regions_in_recovery() {
    let (machine, volume) = create_shared_volume();
    volume.switch(parse_cipher("chacha20-poly1305"), ConversionMode::All).unwrap();
    fill_range(&volume, flake_range(0), 3);
    volume.flush().unwrap();
    machine.cut_power();

    let tenant_volume = open_as(TENANT, &machine).unwrap();
    assert!(tenant_volume.name() == "leased" && tenant_volume.regions().len() == 1);
    assert!(
        tenant_volume.region("main").is_none() && !tenant_volume.advance_background_task().unwrap()
    );
    assert_filled(&tenant_volume, flake_range(0), 2);
    fill_range(&tenant_volume, flake_range(1), 4);
    let report = verify_volume(&tenant_volume);
    assert_eq!(
        (report.checked, report.corrupt.byte_count, report.count_bad_copies()),
        (2 * FLAKE, 0, 0)
    );
    for result in [
        tenant_volume.switch(parse_cipher("chacha8"), ConversionMode::None),
        tenant_volume.add_region("extra", NUGGET, parse_cipher("auto")).map(drop),
        tenant_volume.remove(),
        tenant_volume.destroy_mirror_keys().map(drop),
        tenant_volume.key_manager().map(drop),
        TENANT.unlock(&machine).unwrap().erase(),
    ] {
        assert!(matches!(result, Err(Error::NeedsOwner(_))));
    }
    tenant_volume.close().unwrap();

    let volume = reopen_volume(&machine);
    finish_background_tasks(&volume);
    assert_filled(&volume, flake_range(0), 3);
    assert_filled(&volume.region("leased").unwrap(), flake_range(1), 4);
    volume.region("leased").unwrap().remove().unwrap();
    assert!(matches!(TENANT.unlock(&machine), Err(Error::WrongKey)));
}

#[test]
fn region_key_never_completes_or_discards_a_record_that_it_cannot_verify() {
    let rejection_count = std::cell::Cell::new(0);
    let overwrite = |_: &Machine, volume: Volume| {
        try_fill_range(&volume, nugget_range(0), 3).and_then(|()| volume.flush())
    };
    cut_power_at_each_operation(create_shared_volume, overwrite, |machine, is_done| {
        match open_as(TENANT, machine) {
            Ok(volume) => volume.close().unwrap(),
            Err(Error::NeedsOwner(_)) => rejection_count.set(rejection_count.get() + 1),
            Err(error) => panic!("unexpected error after a power cut: {error}"),
        }
        let first = read_range(&reopen_volume(machine), flake_range(0)).unwrap()[0];
        assert!(first == 3 || (first == 1 && !is_done));
    });
    assert!(rejection_count.get() > 0);
}

#[test]
fn mirror_made_stale_by_a_region_key_on_another_host_is_never_read() {
    let (mut machine, volume) = create_shared_volume();
    for region in volume.regions() {
        region.add_mirror(parse_cipher("auto"), parse_cipher("chacha8")).unwrap();
    }
    finish_background_tasks(&volume);
    volume.close().unwrap();

    let original_counter = mem::replace(&mut machine.counter, Disk::new(machine.faults.clone(), 0));
    let adoption = TENANT.unlock(&machine).unwrap().examine(None).unwrap();
    adoption.accept(machine.open_counter(), None).unwrap().close().unwrap();
    let tenant_volume = open_as(TENANT, &machine).unwrap();
    fill_range(&tenant_volume, flake_range(0), 5);
    tenant_volume.close().unwrap();

    machine.counter = original_counter;
    for access in [Access::ReadOnly, Access::ReadWrite, Access::ReadWrite] {
        let volume = machine.open(access).unwrap();
        assert_filled(&volume.region("leased").unwrap(), flake_range(0), 5);
        let regions = volume.status().regions;
        assert!(regions[0].0.mirror.is_some() && regions[1].0.mirror.is_none());
        volume.close().unwrap();
    }
}

#[test]
fn power_cut_during_erase_leaves_an_intact_volume_or_no_keys() {
    let headers = create_shared_volume().0.read_geometry().unwrap().header_bytes();
    let erase = |_: &Machine, volume: Volume| volume.erase(&volume.key_manager()?.erase()?);
    cut_power_at_each_operation(create_shared_volume, erase, |machine, is_done| {
        match machine.open(Access::ReadWrite) {
            Ok(volume) => {
                assert!(!is_done);
                assert_filled(&volume, flake_range(0), 1);
            }
            Err(error) => {
                assert!(matches!(error, Error::Erased), "{error}");
                assert!(Image::complete_erasure(Arc::new(machine.image.clone())).unwrap());
                let [first, second] = headers.clone().map(|copy| read_image(machine, copy));
                assert!(first == second && first[48..].iter().all(|&byte| byte == 0));
            }
        }
    });
}

#[test]
fn erase_destroys_mirror_key_shares_online_and_offline() {
    for is_online in [true, false] {
        let (machine, volume) = create_shared_volume();
        volume.add_mirror(parse_cipher("auto"), parse_cipher("chacha8")).unwrap();
        let before = machine.image.snapshot();
        if is_online {
            volume.erase(&volume.key_manager().unwrap().erase().unwrap()).unwrap();
            assert!(matches!(try_fill_range(&volume, flake_range(0), 9), Err(Error::ReadOnly)));
            volume.close().unwrap();
        } else {
            machine.unlock().unwrap().erase_shares(machine.open_counter()).unwrap();
            machine.unlock().unwrap().erase().unwrap();
        }
        machine.cut_power();
        assert!(matches!(machine.unlock(), Err(Error::Erased)));
        machine.image.restore(before);
        assert!(reopen_volume(&machine).status().regions[0].0.mirror.is_none());
    }
}

#[test]
fn power_cut_during_a_uuid_change_leaves_the_uuid_of_the_counter_that_opens_the_image() {
    let signing_key = HeaderSigningKey::random(&*Machine::new(7).platform);
    let prepare = || {
        let (machine, volume) = create_shared_volume();
        volume.close().unwrap();
        (machine, volume)
    };
    let original = prepare().0.counter.snapshot();
    let adopt = |machine: &Machine, _| {
        machine.counter.restore(Snapshot::default());
        machine
            .unlock()?
            .examine(None)?
            .accept(machine.open_counter(), Some(signing_key.clone()))
            .map(drop)
    };
    cut_power_at_each_operation(prepare, adopt, |machine, is_done| {
        let is_new = machine.unlock().unwrap().uuid() == signing_key.uuid();
        if !is_new {
            machine.counter.restore(original.clone());
        }
        let volume = match machine.open(Access::ReadWrite) {
            // The record is durable, but the new counter has not been written.
            Err(Error::NoCounter) if is_new && !is_done => machine.adopt().unwrap(),
            opened => opened.unwrap(),
        };
        assert!(is_new || !is_done);
        assert_filled(&volume, flake_range(0), 1);
    });
}
