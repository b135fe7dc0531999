# The default location of the counter for root, for a user, and under sudo.
# shellcheck shell=bash source-path=SCRIPTDIR/..
source "${BASH_SOURCE[0]%/*}/../common.sh"

key=(--key-file /run/key)

sluicebox format disk.img --size 64M "${key[@]}" "${KDF[@]}" &>/run/output
first=(/var/lib/sluicebox/*.rpmb)
grep -F "${first[0]}" /run/output
assert_output_matches 'reboot'

# A new image at the path of a deleted one whose counter remains.
rm disk.img
sluicebox format disk.img --size 64M "${key[@]}" "${KDF[@]}"
sluicebox verify disk.img "${key[@]}"
assert "$(find /var/lib/sluicebox -name '*.rpmb' | wc -l) == 2"

rm /var/lib/sluicebox/*.rpmb
assert_exit_status 8 sluicebox verify disk.img "${key[@]}"
assert_output_matches /var/lib/sluicebox

# The host's files may be unreadable for this user, so it gets its own copy of the program.
printf 'root:x:0:0::/run/home:/bin/sh\nada:x:4321:4321::/run/work/ada:/bin/sh\n' >/run/passwd
mount --bind /run/passwd /etc/passwd
install -d -o 4321 -g 4321 ada
install -m 755 "$(command -v sluicebox)" /run/work/sluicebox
run_as_user() {
    setpriv --reuid 4321 --regid 4321 --clear-groups \
        env -i HOME=/run/work/ada TMPDIR="$TMPDIR" /run/work/sluicebox "$@"
}
run_with_sudo() {
    SUDO_USER=ada SUDO_UID=4321 SUDO_GID=4321 sluicebox "$@"
}

run_as_user format ada/own.img --size 64M "${key[@]}" "${KDF[@]}"
device=$(run_with_sudo attach ada/own.img "${key[@]}")
run_as_user status ada/own.img
run_with_sudo detach "$device"
run_as_user serve ada/own.img "${key[@]}" --run true

run_with_sudo format ada/sudo.img --size 64M "${key[@]}" "${KDF[@]}"
chown 4321 ada/sudo.img
run_as_user serve ada/sudo.img "${key[@]}" --run true
assert "$(find ada/.local/state/sluicebox -name '*.rpmb' -perm 600 | wc -l) == 2"
assert "$(find ada ! -user 4321 | wc -l) == 0"
