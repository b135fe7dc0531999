# Files on f2fs survive switches and `sluicebox panic` while mounted, a restart of the server,
# and a SIGKILL of the server.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

create_tree
format_volume disk.img --size 1G
start_server disk.img
connect_nbd_device -block-size 512
mkfs.f2fs -q /dev/nbd0
mount -t f2fs /dev/nbd0 /run/mnt
mkdir /run/mnt/busy
(while [[ ! -e /run/switched ]]; do
    dd if="tree/dé jà/vu/large" of=/run/mnt/busy/file bs=64k count=4 conv=fsync status=none
    dd if=/run/mnt/busy/file bs=64k iflag=direct status=none | cmp -n 262144 - "tree/dé jà/vu/large"
done) &
busy=$!
sluicebox switch /dev/nbd0 chacha8 --convert none
cp -a tree /run/mnt
sync
sluicebox switch /dev/nbd0 salsa8 --convert reads
sluicebox switch /dev/nbd0 chacha12
sluicebox mirror add /dev/nbd0 chacha8
: >/run/switched
wait "$busy"
sluicebox switch /dev/nbd0 chacha12 --wait
sluicebox panic /dev/nbd0
echo 3 >/proc/sys/vm/drop_caches
assert_tree_matches_mount
umount /run/mnt
disconnect_nbd_device
stop_server

start_server disk.img
connect_nbd_device -block-size 512
mount -t f2fs /dev/nbd0 /run/mnt
assert_tree_matches_mount
rm -r tree/small /run/mnt/tree/small
umount /run/mnt
kill -KILL "$server"
assert_exit_status 137 wait "$server"
rm "$SOCKET"
nbd-client -d /dev/nbd0 || true
wait_until is_free /dev/nbd0

start_server disk.img
connect_nbd_device -block-size 512
check_f2fs /dev/nbd0
mount -t f2fs /dev/nbd0 /run/mnt
assert_tree_matches_mount
umount /run/mnt
disconnect_nbd_device
stop_server
verify_volume disk.img
