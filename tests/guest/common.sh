# Sourced by every scenario. Creates a scratch file system as the working directory and a key file,
# and defines the shared functions.
# shellcheck shell=bash

set -Eeuo pipefail
trap 'echo "FAILED at ${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND" >&2' ERR

export PATH=/run/test/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/home TMPDIR=/run/tmp LC_ALL=C
# No progress bars in the transcript.
export TERM=dumb
# A scenario that needs a counter file of its own appends --counter.
OPEN=(--key-file /run/key)
readonly KDF=(--kdf-memory 1M --kdf-iterations 1)
readonly SOCKET=/run/nbd.sock
readonly URI="nbd+unix:///?socket=$SOCKET"

# The host's root is read-only, so the default counter directory needs a tmpfs.
mount -t tmpfs -o mode=755 tmpfs /var/lib
mkdir "$HOME" /run/work /run/mnt
mkdir -m 1777 "$TMPDIR"
mkfs.ext4 -q -E nodiscard,lazy_journal_init /dev/vda
mount -o noinit_itable /dev/vda /run/work
cd /run/work || exit
printf 'a key for tests' >/run/key

# assert EXPRESSION: prints an arithmetic expression, and fails if it is false.
assert() {
    echo "assert $1"
    (($1))
}

# assert_exit_status STATUS COMMAND...: asserts that COMMAND exits with STATUS.
# Saves its output in /run/output.
assert_exit_status() {
    local status=0
    "${@:2}" &>/run/output || status=$?
    cat /run/output
    assert "$status == $1"
}

# assert_output_matches PATTERN: asserts that /run/output matches PATTERN, ignoring letter case.
assert_output_matches() {
    grep -qiE "$1" /run/output
}

format_volume() {
    sluicebox format "$@" "${OPEN[@]}" "${KDF[@]}"
}

verify_volume() {
    sluicebox verify "$1" "${OPEN[@]}"
}

start_server() {
    sluicebox serve "$1" "${OPEN[@]}" --socket "$SOCKET" &
    server=$!
    until [[ -S $SOCKET ]]; do
        kill -0 "$server"
        sleep 0.1
    done
}

stop_server() {
    kill -TERM "$server"
    wait "$server"
}

# run_qemu_io COMMAND...: runs qemu-io commands against the server, and fails if any command fails.
run_qemu_io() {
    local command arguments=()
    for command; do
        arguments+=(-c "$command")
    done
    qemu-io -f raw "${arguments[@]}" "$URI"
}

connect_nbd_device() {
    nbd-client -unix "$SOCKET" /dev/nbd0 "$@"
    wait_until is_connected /dev/nbd0
}

disconnect_nbd_device() {
    nbd-client -d /dev/nbd0
    wait_until is_free /dev/nbd0
}

is_connected() {
    (($(<"/sys/block/${1##*/}/size") > 0))
}

is_free() {
    [[ ! -e /sys/block/${1##*/}/pid ]]
}

wait_until() {
    local deadline=$((SECONDS + 120))
    until "$@"; do
        ((SECONDS < deadline))
        sleep 0.1
    done
}

# Runs fsck.f2fs on the device $1, and checks its report as well as its exit status.
check_f2fs() {
    fsck.f2fs -f --dry-run "$1" | tee /run/output
    assert_output_matches '\[Ok\.\.\]'
    assert "$(grep -cE '\[Fail\]|ASSERT' /run/output || true) == 0"
}

# Prints the number of bytes that are allocated to the file $1.
get_allocated_bytes() {
    du --block-size=1 "$1" | cut -f1
}

# Creates the directory `tree`, with files from empty to several nuggets long, a sparse file and a symlink.
create_tree() {
    mkdir -p tree/small "tree/dé jà/vu"
    head -c 1500000 /dev/urandom | split --bytes=7001 - tree/small/
    head -c 9000001 /dev/urandom >"tree/dé jà/vu/large"
    printf end | dd of=tree/sparse bs=1 seek=5000000 status=none
    : >tree/empty
    ln -s small/aa tree/link
}

assert_tree_matches_mount() {
    diff --recursive --no-dereference tree /run/mnt/tree
}

# start_systemd FUNCTION...: executes systemd, which boots, runs the last FUNCTION and powers off.
# The host's /etc/systemd is hidden. Timeouts are disabled, so a unit that hangs fails the test.
start_systemd() {
    mount -t tmpfs tmpfs /etc/systemd
    mkdir /etc/systemd/system
    ln -s /dev/null /etc/systemd/system/systemd-tmpfiles-setup.service
    printf '%s\n' '[Manager]' Default{TimeoutStart,TimeoutStop,DeviceTimeout}Sec=infinity \
        >/etc/systemd/system.conf
    cat >/run/scenario <<END
set -xeuo pipefail; PATH=$PATH
trap 'echo "guest: exit status \$?"; systemctl poweroff' EXIT
$(declare -f "$@")
${*: -1}
END
    cat >/etc/systemd/system/scenario.service <<END
[Unit]
Requires=dbus.service
After=dbus.service

[Service]
ExecStart=/bin/bash /run/scenario
StandardOutput=tty
END
    cat >/etc/systemd/system/emergency.service <<END
[Unit]
DefaultDependencies=no
SuccessAction=poweroff-immediate

[Service]
ExecStart=journalctl --no-pager
StandardOutput=tty
END
    cd / || exit
    # The empty value stops systemd from detecting a container by the marker files in the host's root.
    container='' exec /lib/systemd/systemd --unit=scenario.service
}
