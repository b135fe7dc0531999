# Writing more than the machine's memory, to a server on the same host, does not deadlock.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

format_volume disk.img --size 1G
device=$(sluicebox attach disk.img "${OPEN[@]}")

mkfs.ext4 -q "$device"
mount "$device" /run/mnt
echo 80 >/proc/sys/vm/dirty_ratio
head -c 1000003 /dev/urandom >seed
generate_stream() {
    for _ in {1..160}; do echo seed; done | xargs cat
}
assert "$(awk '$1 == "MemTotal:" { print $2 }' /proc/meminfo) * 1024 < 2 * 160 * 1000003"

generate_stream >/run/mnt/first &
generate_stream >/run/mnt/second
wait $!
umount /run/mnt
mount "$device" /run/mnt
generate_stream | cmp - /run/mnt/first
generate_stream | cmp - /run/mnt/second
umount /run/mnt

# PR_SET_IO_FLUSHER shows as PF_MEMALLOC_NOIO and PF_LOCAL_THROTTLE, which each writer must have.
image_fd=$(find /proc/[0-9]*/fd -lname "$PWD/disk.img" -print -quit 2>/dev/null || true)
writers=$(grep -l '^wchar: [1-9]' "${image_fd%/fd/*}"/task/*/io || true)
[[ -n $writers ]]
for writer in $writers; do
    # A thread that has exited since then has no flags to check.
    flags=$(sed 's/.*) //' "${writer%/io}/stat" | cut -d' ' -f7) || continue
    assert "($flags & 0x180000) == 0x180000"
done
sluicebox detach "$device"
