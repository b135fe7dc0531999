# import and export, from and to block devices.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

create_loop_device() {
    truncate --size "$2" "$1"
    losetup --find --show "${@:3}" "$1"
}

# The size is not a multiple of the last device's sectors.
readonly SIZE=$(((12 << 20) + 512))
source=$(create_loop_device source.raw "$SIZE")
volume=$(create_loop_device volume.raw 64M)
mkfs.ext4 -q "$source"
mount "$source" /run/mnt
head -c 1500000 /dev/urandom >/run/mnt/file
assert_exit_status 5 sluicebox import "$source" "$volume" "${OPEN[@]}" "${KDF[@]}"
umount /run/mnt
assert_exit_status 1 sluicebox import /dev/vdb "$volume" "${OPEN[@]}" "${KDF[@]}"
assert_output_matches 'larger device'
sluicebox import "$source" "$volume" "${OPEN[@]}" "${KDF[@]}"

# The destination must read as zeros in the volume's holes, and keep its contents past the volume's end.
head -c 13M /dev/zero | tr '\0' x >used.raw
used=$(create_loop_device used.raw 13M --sector-size 4096)
assert_exit_status 5 sluicebox export "$volume" "$used" "${OPEN[@]}"
assert_exit_status 1 sluicebox export "$volume" "$(create_loop_device small.raw 1M)" "${OPEN[@]}"
sluicebox export "$volume" "$used" --force "${OPEN[@]}"
cmp --bytes "$SIZE" source.raw used.raw
assert "$(tail -c +$((SIZE + 1)) used.raw | tr -d x | wc -c) == 0"

# A killed import leaves neither a partial volume on a device, nor the header of the one that it replaced.
large=$(create_loop_device large.raw 512M)
sluicebox format "$large" --size 8M "${OPEN[@]}" "${KDF[@]}"
truncate --size 400M large-source.img
cryptsetup luksFormat large-source.img /run/key --batch-mode --type luks1 --pbkdf-force-iterations 1000
written=$(get_allocated_bytes large.raw)
sluicebox import large-source.img "$large" --force --exact --source-key-file /run/key \
    "${OPEN[@]}" "${KDF[@]}" &
is_filling() {
    (($(get_allocated_bytes large.raw) > written + (10 << 20)))
}
wait_until is_filling
kill -KILL $!
assert_exit_status 137 wait $!
assert_exit_status 4 sluicebox adopt "$large" --yes --accept-rollback --accept-loss --key-file /run/key
