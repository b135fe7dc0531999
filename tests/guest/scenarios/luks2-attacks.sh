# Runs the attack harness against LUKS2 with integrity. It writes its results to the spare disk.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

# The harness starts cryptsetup over a hundred times. From the host's root, finding its libraries would take
# longer than its work, so everything runs from memory.
mapfile -t programs < <(command -v bash cryptsetup sha256sum timeout /run/test/system)
mapfile -t libraries < <(ldd "${programs[@]}" | grep -oP '/\S+(?= \(0x)' | sort -u)
mkdir -p /run/root/{dev,proc,sys,"$TMPDIR"}
cp --dereference --parents "${programs[@]}" "${libraries[@]}" /etc/ld.so.cache /run/root
for directory in /dev /proc /sys; do
    mount --bind "$directory" "/run/root$directory"
done

# The kernel would report each bad sector on the console.
dmesg --console-off
SLUICEBOX_TEST_IN_GUEST=1 CARGO_BIN_EXE_sluicebox=/run/test/bin/sluicebox \
    chroot /run/root /run/test/system --exact "$(</run/test/test-name)"
