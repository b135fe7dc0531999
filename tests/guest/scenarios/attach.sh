# attach and detach, with two volumes and each way of naming one.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

get_server_pid() {
    sluicebox status "$1" --json | grep -oP '"pid": *\K\d+'
}

# The guest's init does not always reap an orphan at once.
has_exited() {
    ! grep -qsP '^State:\t[^Z]' "/proc/$1/task/"*/status
}

image="my dísk.img"
# No command may need nbd-client.
cp "$(command -v nbd-client)" /run/nbd-client
mount --bind /bin/false "$(command -v nbd-client)"
create_tree
format_volume "$image" --size 1G
sluicebox format other.img --size 4T "${OPEN[@]}" "${KDF[@]}"

# The end of a login session sends SIGHUP to every process that is still in the session.
setsid --wait bash -c 'sluicebox attach "$@" >/run/device; trap "" HUP; kill -HUP 0' \
    - "$image" "${OPEN[@]}"
device=$(</run/device)
other_device=$(sluicebox attach other.img "${OPEN[@]}")
[[ -b $device && -b $other_device && $device != "$other_device" ]]
assert "$(blockdev --getsize64 "$device") == 1 << 30"
assert "$(blockdev --getsize64 "$other_device") == 1 << 42"
queue=/sys/block/${device##*/}/queue
assert "$(<"$queue/logical_block_size") == 4096 && $(blockdev --getro "$device") == 0"
assert "$(<"$queue/fua") == 1 && $(<"$queue/discard_max_bytes") > 0"
[[ $(<"$queue/write_cache") == 'write back' ]]
mount -t debugfs debugfs /sys/kernel/debug
assert "$(<"/sys/kernel/debug/nbd/${device##*/}/timeout") == 0"
assert_exit_status 5 sluicebox attach "$image" "${OPEN[@]}"
sluicebox status | grep -F "$image"
sluicebox status "$device" --json | grep integrity_errors

mkfs.f2fs -q "$device"
mount -t f2fs "$device" /run/mnt
cp -a tree /run/mnt
assert_exit_status 5 sluicebox detach "$device"
assert_output_matches 'mount'
assert_tree_matches_mount
umount /run/mnt

# A second region gets a device from the running server, and later a server of its own.
sluicebox region add "$device" "a=b c" --size 8M
region_device=$(sluicebox attach "$image" --region "A=B C")
assert "$(blockdev --getsize64 "$region_device") == 8 << 20"
printf secret >"$region_device"
assert_exit_status 5 sluicebox attach "$image" --region "a=b c"
sluicebox detach "$device"
is_free "$device"
is_free "$region_device"
region_device=$(sluicebox attach "$image" --region "a=b c" "${OPEN[@]}")
[[ $(head -c 6 "$region_device") == secret ]]
sluicebox detach "$region_device"

# This write is in the kernel's cache only, for as long as something holds the device open.
exec 3<"$other_device"
printf 'far end' | dd of="$other_device" bs=1 seek=$((3 << 40)) status=none
sluicebox detach other.img --force
exec 3<&-
other_device=$(sluicebox attach other.img "${OPEN[@]}")
[[ $(dd if="$other_device" bs=1 skip=$((3 << 40)) count=7 status=none) == 'far end' ]]
sluicebox detach "$other_device"

# The kernel scans the partition table. This one has a partition of 2048 sectors at sector 2048.
other_device=$(sluicebox attach other.img "${OPEN[@]}")
printf '\x83\0\0\0\0\x08\0\0\0\x08' | dd of="$other_device" bs=1 seek=450 status=none
printf '\x55\xaa' | dd of="$other_device" bs=1 seek=510 status=none
sluicebox detach "$other_device"
other_device=$(sluicebox attach other.img "${OPEN[@]}" --block-size 512)
assert "$(blockdev --getss "$other_device") == 512"
assert "$(blockdev --getsize64 "${other_device}p1") == 2048 * 512"

# The server exits when its device is disconnected by another program.
server=$(get_server_pid other.img)
/run/nbd-client -d "$other_device"
wait_until has_exited "$server"

# The server reads keys from the caller's descriptors, and then keeps none of them.
flock /run/lock-file sluicebox attach other.img --key-file /dev/fd/3 \
    3</run/key 70>/run/unused
flock --nonblock /run/lock-file true
server=$(get_server_pid other.img)
[[ $(readlink "/proc/$server/fd/"*) == *other.img* ]]
assert_exit_status 1 grep -E '/run/(key|lock-file|unused)' <(readlink "/proc/$server/fd/"*)
sluicebox detach other.img
other_device=$(sluicebox attach other.img --key-file <(cat /run/key))

# --force frees the device of a server that was killed.
server=$(get_server_pid other.img)
kill -KILL "$server"
wait_until has_exited "$server"
assert_exit_status 1 sluicebox detach "$other_device"
assert_output_matches 'add --force'
sluicebox detach "$other_device" --force
is_free "$other_device"

device=$(sluicebox attach "$image" --read-only "${OPEN[@]}")
assert "$(blockdev --getro "$device") == 1"
mount -t f2fs -o ro "$device" /run/mnt
assert_tree_matches_mount
umount /run/mnt
sluicebox detach "$image"
verify_volume "$image"

printf wrong >wrong.key
assert_exit_status 2 sluicebox attach "$image" --key-file wrong.key
wait_until is_free "$device"

# A public key to one region attaches that region, and `erase` disconnects the device.
age-keygen -o bob
sluicebox key add "$image" --recipient "$(age-keygen -y bob)" --region "a=b c" "${OPEN[@]}"
device=$(sluicebox attach "$image" --identity bob)
[[ $(head -c 6 "$device") == secret ]]
sluicebox detach "$device"
device=$(sluicebox attach "$image" "${OPEN[@]}")
sluicebox erase "$device" --yes "${OPEN[@]}"
wait_until is_free "$device"
assert_exit_status 2 sluicebox attach "$image" "${OPEN[@]}"
