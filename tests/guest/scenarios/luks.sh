# dm-crypt and Sluicebox read each other's writes. The host wrote `plain` to each of its volumes.
# QEMU 7.2 computes VAES wrongly, so the server must detect that and not use VAES.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

export DM_DISABLE_UDEV=1
readonly LUKS=(--luks --key-file /run/key)
readonly MAPPED=/dev/mapper/luks

open_mapping() {
    cryptsetup open "$1" luks --key-file /run/key
}

grep -qw vaes /proc/cpuinfo
head -c 1M /dev/urandom >dm-crypt.raw
head -c 1M /dev/urandom >sluicebox.raw
for volume in /run/test/*.luks; do
    echo "== $volume"
    cp "$volume" disk.img
    open_mapping disk.img
    cmp "$MAPPED" /run/test/plain
    dd if=dm-crypt.raw of="$MAPPED" bs=1M conv=fsync status=none
    cryptsetup close luks

    # shellcheck disable=SC2016 # The server sets $uri.
    SLUICEBOX_LOG=debug sluicebox serve disk.img "${LUKS[@]}" \
        --run 'nbdcopy "$uri" actual.raw && nbdcopy sluicebox.raw "$uri"'
    cmp actual.raw dm-crypt.raw
    open_mapping disk.img
    cmp "$MAPPED" sluicebox.raw
    cryptsetup close luks
done

# A file system of 1 KiB blocks mounts only if the device has the volume's 512-byte sectors.
# Its offset is past 2 TiB, where a sector number no longer fits in 32 bits.
readonly FAST_KDF=(--batch-mode --pbkdf pbkdf2 --pbkdf-force-iterations 1000)
create_loop_device_at_3_tib() {
    losetup --find --show --offset 3T --sizelimit 8M "$1"
}
truncate --size 4T large.img
loop=$(losetup --find --show large.img)
cryptsetup luksFormat "$loop" /run/key "${FAST_KDF[@]}" --sector-size 512 --offset 4096
assert_exit_status 4 sluicebox attach "$loop" --key-file /run/key
device=$(sluicebox attach "$loop" "${LUKS[@]}")
assert "$(blockdev --getss "$device") == 512"
sluicebox status "$device" | grep 'no integrity or rollback protection'
part=$(create_loop_device_at_3_tib "$device")
mkfs.ext4 -q -b 1024 "$part"
mount "$part" /run/mnt
cp sluicebox.raw /run/mnt
assert_exit_status 5 open_mapping "$loop"
umount /run/mnt
losetup --detach "$part"
sluicebox detach "$device"

open_mapping "$loop"
assert_exit_status 5 sluicebox serve "$loop" "${LUKS[@]}" --run true
part=$(create_loop_device_at_3_tib "$MAPPED")
e2fsck -fn "$part"
mount "$part" /run/mnt
cmp sluicebox.raw /run/mnt/sluicebox.raw

truncate --size 32M tagged.img
cryptsetup luksFormat tagged.img /run/key "${FAST_KDF[@]}" --integrity hmac-sha256 --integrity-no-wipe
assert_exit_status 4 sluicebox serve tagged.img "${LUKS[@]}" --run true
assert_output_matches 'dm-integrity'
