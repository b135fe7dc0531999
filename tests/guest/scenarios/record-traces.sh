# Records the requests that f2fs and ext4 send for StrongBox's workload, as logs that fio replays.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

# Each file is written and read in order, then at random. Its reads all reach the device.
run_workload() {
    local size mode jobs=()
    for size in 4 512 5120 40960; do
        for mode in write read randwrite randread; do
            jobs+=(--name="$mode" --rw="$mode" --filename="/run/mnt/$size" --size="${size}K"
                --bs="$((size < 128 ? size : 128))K" --stonewall)
        done
    done
    fio --thread --ioengine=psync --sync=1 --fallocate=none --create_on_open=1 --invalidate=1 \
        --eta=never --output=/dev/null "${jobs[@]}"
}

# fio cannot send FUA, so such a write is followed by a flush.
convert_to_fio_log() {
    local action first second third
    printf 'fio version 2 iolog\nnbd add\nnbd open\n'
    while read -r _ _ _ action _ first second third _; do
        case $action in
        Read | Write) echo "nbd ${action,} $((${first#offset=})) $((${second#count=}))" ;;
        Trim | Zero) return 1 ;;
        esac
        if [[ $action == Flush || $third == fua=1 ]]; then echo 'nbd sync 0 0'; fi
    done
    echo 'nbd close'
}

# record_trace FILE_SYSTEM MOUNT_OPTIONS MKFS_OPTION...
record_trace() {
    nbdkit --foreground --unix "$SOCKET" --filter=log memory 256M logfile=/run/log logappend=true &
    server=$!
    wait_until test -S "$SOCKET"
    connect_nbd_device -block-size 4096
    "mkfs.$1" -q "${@:3}" /dev/nbd0
    mount -t "$1" -o "$2" /dev/nbd0 /run/mnt
    sync
    : >/run/log
    run_workload
    umount /run/mnt
    convert_to_fio_log </run/log >"$1.log"
    disconnect_nbd_device
    stop_server
    rm -f "$SOCKET"
}

# nbdkit's LUKS filter cannot trim.
record_trace f2fs nodiscard
record_trace ext4 nodiscard -b 4096 -E lazy_itable_init=0,lazy_journal_init=0
tar --create --file /dev/vdb f2fs.log ext4.log
sync /dev/vdb
