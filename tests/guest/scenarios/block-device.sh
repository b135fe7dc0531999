# A block device as the image.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

get_volume_size() {
    sluicebox info "$1" --json | sed -nE 's/^  "size": ([0-9]+).*/\1/p'
}

truncate --size 128M small.raw
small=$(losetup --find --show small.raw)
mkfs.ext4 -q "$small"
assert_exit_status 5 format_volume "$small"
mount "$small" /run/mnt
assert_exit_status 5 format_volume "$small" --force
umount /run/mnt
assert_exit_status 1 format_volume "$small" --force --size 1G
e2fsck -fn "$small"

# The device's previous contents must not be readable, and the default size must be fully writable.
format_volume "$small" --force
size=$(get_volume_size "$small")
start_server "$small"
assert_exit_status 5 sluicebox serve "$small" "${OPEN[@]}" --socket /run/second.sock
# udev skips a device while another process has a flock on it.
flock --nonblock "$small" true
assert_exit_status 1 sluicebox region add "$small" more --size 8M
assert_output_matches 'cannot hold'
assert_exit_status 1 sluicebox mirror add "$small" hc-256
assert_output_matches 'cannot hold'
run_qemu_io "read -P 0 0 $size" "write -P 1 0 $size" "write -P 2 0 $size" 'discard 1M 2M' flush
stop_server
start_server "$small"
run_qemu_io 'read -P 2 0 1M' 'read -P 0 1M 2M' "read -P 2 3M $((size - (3 << 20)))"
stop_server
verify_volume "$small"

# A trim reaches the device as a discard, which a loop device turns into a hole in its file.
count_discarded_bytes() {
    awk '{ print $14 * 512 }' "/sys/block/${small##*/}/stat"
}
discarded_before=$(count_discarded_bytes) space_before=$(get_allocated_bytes small.raw)
start_server "$small"
run_qemu_io 'discard 8M 16M' flush
stop_server
assert "$(count_discarded_bytes) - $discarded_before >= 8 << 20"
assert "$space_before - $(get_allocated_bytes small.raw) >= 8 << 20"

# A volume of 16 GiB or more needs at most 3% more space than its size.
format_volume /dev/vdb
size=$(get_volume_size /dev/vdb)
assert "$size >= 16 << 30 && $(blockdev --getsize64 /dev/vdb) * 100 <= $size * 103"
start_server /dev/vdb
run_qemu_io "write -P 3 $((size - 4096)) 4096" flush "read -P 3 $((size - 4096)) 4096"
stop_server
