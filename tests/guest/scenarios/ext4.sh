# Files on ext4 survive a restart of the server, and fstrim frees the host space of deleted files.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

create_tree
format_volume disk.img --size 1G
start_server disk.img
connect_nbd_device -connections 4
mkfs.ext4 -q /dev/nbd0
mount -t ext4 /dev/nbd0 /run/mnt
cp -a tree /run/mnt
dd if=/dev/zero of=/run/mnt/filler bs=1M count=64 conv=fsync status=none
umount /run/mnt
disconnect_nbd_device
stop_server
before=$(get_allocated_bytes disk.img)

start_server disk.img
connect_nbd_device -block-size 4096
mount -t ext4 /dev/nbd0 /run/mnt
rm /run/mnt/filler
sync -f /run/mnt
fstrim --verbose /run/mnt
assert_tree_matches_mount
umount /run/mnt
e2fsck -fn /dev/nbd0
disconnect_nbd_device
stop_server
assert "$before - $(get_allocated_bytes disk.img) >= 48 << 20"
verify_volume disk.img
