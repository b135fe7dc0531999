# The device under the image has an unreadable sector.
# shellcheck shell=bash source-path=SCRIPTDIR
source "${BASH_SOURCE[0]%/*}/storage-common.sh"

readonly IMAGE=/run/mnt/disk.img HOST_SECTORS=$((320 << 11)) DATA_BYTES=$((6 << 20))

# Prints the device sector that holds the byte $1 of the image.
find_sector() {
    filefrag -e -b512 "$IMAGE" | tr -s '.:' ' ' | awk -v sector=$(($1 / 512)) \
        '$1 ~ /^[0-9]+$/ && $2 <= sector && sector <= $3 { print $4 + sector - $2 }'
}

# Replaces the table of /dev/mapper/host with standard input.
load_table() {
    dmsetup reload host
    dmsetup resume host
}

remount_host() {
    umount /run/mnt
    mount /dev/mapper/host /run/mnt
}

# has_status FILTER: the jq filter is true of the volume's status.
has_status() {
    sluicebox status "$IMAGE" --json | jq --exit-status "$1" >/dev/null
}

check_bad_sector() {
    local data_end sector offset
    mount /dev/mapper/host /run/mnt
    format_volume "$IMAGE" --size 16M --cipher salsa20
    start_server "$IMAGE"
    run_qemu_io "write -P 1 0 $DATA_BYTES" flush
    stop_server

    # The last data in the image is an extent. A sequential read has its largest folios there.
    remount_host
    data_end=$(qemu-img map -f raw --output json "$IMAGE" | jq 'map(select(.data))[-1] | .start + .length')
    sector=$(find_sector $((data_end - 200 * 1024 + 512)))
    load_table <<END
0 $sector linear $loop 0
$sector 1 error
$((sector + 1)) $((HOST_SECTORS - sector - 1)) linear $loop $((sector + 1))
END
    remount_host

    assert_exit_status 4 sluicebox verify "$IMAGE" "${OPEN[@]}" --json
    sed -n '/^{/,/^}/p' /run/output >report.json
    jq --exit-status '.unreadable_bytes == 4096 and .damaged == .unreadable' report.json >/dev/null
    offset=$(jq '.unreadable[0].offset' report.json)

    start_server "$IMAGE" 2>server.log
    sluicebox switch "$IMAGE" chacha12
    wait_until grep 'background task has stalled' server.log
    has_status '.regions[0].sweeping and .flakes_by_cipher.salsa20 == 128'
    run_qemu_io "read -P 1 0 $offset" "read -P 1 $((offset + 4096)) $((DATA_BYTES - offset - 4096))"
    assert_exit_status 1 run_qemu_io "read $offset 4096"
    assert_output_matches 'Input/output error'
    assert_exit_status 4 verify_volume "$IMAGE"
    assert_output_matches 'storage error: 4096 bytes cannot be read'

    load_table <<<"0 $HOST_SECTORS linear $loop 0"
    wait_until has_status '.regions[0].sweeping | not'
    has_status ".flakes_by_cipher == {chacha12: $((DATA_BYTES / 4096))} and .integrity_errors == 0"
    run_qemu_io "read -P 1 0 $DATA_BYTES"
    stop_server
    verify_volume "$IMAGE"
    umount /run/mnt
}

load_modules xfs
loop=$(create_loop_device host.raw $((HOST_SECTORS * 512)))
dmsetup create host --table "0 $HOST_SECTORS linear $loop 0"

echo '== XFS'
mkfs.xfs -q /dev/mapper/host
check_bad_sector

echo '== ext4'
mkfs.ext4 -q -F -b 4096 /dev/mapper/host
check_bad_sector
