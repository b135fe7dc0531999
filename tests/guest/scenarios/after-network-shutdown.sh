# Both volumes of network-shutdown.sh were unmounted and closed before the network stopped.
# shellcheck shell=bash source-path=SCRIPTDIR
source "${BASH_SOURCE[0]%/*}/after-shutdown.sh"

[[ -e extra/shared.img ]]
grep -x 'No server is running.' servers-at-network-stop
