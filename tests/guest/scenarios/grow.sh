# grow resizes the device of its region, and no other, under a mounted file system.
# The volume is then backed up to a block device, including unsynced files, and restored from it.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

create_tree
format_volume disk.img --size 64M
device=$(sluicebox attach disk.img "${OPEN[@]}")
sluicebox region add "$device" other --size 8M
other=$(sluicebox attach disk.img --region other)
mkfs.ext4 -q "$device"
mount "$device" /run/mnt
cp -a tree /run/mnt

assert_exit_status 0 sluicebox grow "$device" --size 256M
assert_output_matches "Resized: +$device"
assert "$(blockdev --getsize64 "$device") == 256 << 20"
assert "$(blockdev --getsize64 "$other") == 8 << 20"
resize2fs "$device"
fallocate --length 70M /run/mnt/larger-than-before

sluicebox grow disk.img --region other --size +1M
assert "$(blockdev --getsize64 "$other") == 9 << 20"
assert "$(blockdev --getsize64 "$device") == 256 << 20"

sluicebox backup "$device" /dev/vdb
echo unsynced >/run/mnt/later
assert_exit_status 0 sluicebox backup "$device" /dev/vdb
assert_output_matches incremental
umount /run/mnt
sluicebox detach "$device"
verify_volume disk.img

sluicebox backup /dev/vdb restored.img --no-counter --key-file /run/key
sluicebox adopt restored.img --accept-rollback --yes "${OPEN[@]}"
device=$(sluicebox attach restored.img "${OPEN[@]}")
mount "$device" /run/mnt
assert_tree_matches_mount
[[ $(</run/mnt/later) == unsynced ]]
umount /run/mnt
e2fsck -fn "$device"
sluicebox detach "$device"

# In a PID namespace, a server finds its devices by their backend identifiers, and does not resize
# the device of a second server, whose region has the same name.
grow_in_pid_namespace() {
    local first second
    first=$(sluicebox attach restored.img --key-file /run/key)
    second=$(sluicebox attach restored.img --region other)
    sluicebox grow "$first" --size 300M
    sluicebox grow "$second" --region other --size 12M
    (($(blockdev --getsize64 "$first") == 300 << 20 && $(blockdev --getsize64 "$second") == 12 << 20))
    sluicebox detach "$second"
    is_free "$first"
    is_free "$second"
}
format_volume unrelated.img --size 8M
unrelated=$(sluicebox attach unrelated.img "${OPEN[@]}")
unshare --pid --fork --mount-proc \
    bash -euxc "$(declare -f is_free grow_in_pid_namespace); grow_in_pid_namespace"
assert "$(blockdev --getsize64 "$unrelated") == 8 << 20"
sluicebox detach "$unrelated"

# A device from nbd-client is found by its PID. Without CAP_SYS_ADMIN in the server or in the
# command it keeps its size, which is an error.
without_admin=(setpriv --bounding-set -sys_admin)
"${without_admin[@]}" sluicebox serve unrelated.img "${OPEN[@]}" --socket "$SOCKET" &
server=$!
wait_until test -S "$SOCKET"
connect_nbd_device -block-size 4096
assert_exit_status 1 "${without_admin[@]}" sluicebox grow unrelated.img --size 16M
assert_output_matches '/dev/nbd0 has its old size: .*not permitted'
sluicebox grow unrelated.img --size +0
assert "$(blockdev --getsize64 /dev/nbd0) == 16 << 20"
disconnect_nbd_device
stop_server
