# Sourced by the storage scenarios. Extends common.sh.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

export DM_DISABLE_UDEV=1

# Loads modules from the ON_DEMAND_MODULES of tests/guest/build.
load_modules() {
    modprobe --dirname /run/test/on-demand --config /dev/null --all "$@"
}

# create_loop_device FILE SIZE: creates a sparse file, and prints the path of a loop device over it.
create_loop_device() {
    truncate --size "$2" "$1"
    losetup --find --show "$1"
}

# write_unflushed OFFSET LENGTH: writes to /dev/nbd0, with neither FUA nor a flush.
# `run_qemu_io` cannot do that, because the server flushes at the end of a connection.
write_unflushed() {
    dd if=/dev/urandom of=/dev/nbd0 seek="$1" bs="$2" count=1 iflag=fullblock \
        oflag=direct,seek_bytes status=none
}

# Fills the file system of the directory $1 with the file `filler`.
fill_file_system() {
    fallocate --length $(($(stat --file-system --format "%a * %S" "$1"))) "$1/filler"
}

kill_server() {
    kill -KILL "$server"
    assert_exit_status 137 wait "$server"
    rm "$SOCKET"
}
