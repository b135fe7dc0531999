# Argon2 needs more memory than the cgroup allows.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

sluicebox format disk.img --size 64M "${OPEN[@]}" --kdf-memory 128M --kdf-iterations 1

echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir -p /sys/fs/cgroup/limited/inner
echo 64M >/sys/fs/cgroup/limited/memory.max
run_limited() (
    echo "$BASHPID" >/sys/fs/cgroup/limited/inner/cgroup.procs
    exec sluicebox "$@"
)

assert_exit_status 3 run_limited verify disk.img "${OPEN[@]}"
assert_output_matches '128(\.0+)? MiB'
assert "$(grep -oE '[0-9.]+ MiB' /run/output | sort -u | wc -l) >= 2"

new=(new.img --size 64M "${OPEN[@]}")
assert_exit_status 3 run_limited format "${new[@]}" --kdf-memory 128M --kdf-iterations 1
[[ ! -e new.img ]]
assert "$(find /var/lib/sluicebox -type f | wc -l) == 1"

# The default cost adapts to the limit.
run_limited format "${new[@]}"
grep -x 'oom_kill 0' /sys/fs/cgroup/limited/memory.events
