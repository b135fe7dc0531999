# The previous boot unmounted every file system cleanly, and no file is lost.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

assert_cleanly_unmounted() {
    dumpe2fs -h "$1" >/run/superblock
    assert_exit_status 1 grep needs_recovery /run/superblock
    e2fsck -fn "$1"
}

assert_cleanly_unmounted /dev/vdb
mkdir /run/store
mount /dev/vdb /run/store
cd /run/store || exit
device=$(sluicebox attach disk.img --key-file /run/key --counter counter)
assert_cleanly_unmounted "$device"
mount "$device" /run/mnt
assert_tree_matches_mount
umount /run/mnt
sluicebox detach "$device"

shopt -s nullglob
for image in extra/*.img; do
    device=$(sluicebox attach "$image" --key-file /run/key --no-counter --read-only)
    assert_cleanly_unmounted "$device"
    mount -o ro "$device" /run/mnt
    assert_tree_matches_mount
    umount /run/mnt
    sluicebox detach "$device"
done
