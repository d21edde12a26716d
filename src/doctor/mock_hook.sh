#!/bin/sh
# The hook of a mock platform, for `porthole doctor --driver external`. Its guest is the helper, run in new namespaces.
set -eu
cd "$(dirname "$0")"
case $1 in
    wake)
        kill -s CONT -- "-$(cat group)" && exit
        netns=$(sed 's/.*"netns":"\([^"]*\)".*/\1/')
        # shellcheck disable=SC2016
        setsid nsenter --net="$netns" unshare --mount --pid --fork --mount-proc sh -ec '
            mount -t tmpfs -o mode=1777 run /run
            mount -t tmpfs -o mode=1777 tmp /dev/shm
            cp helper /run/helper
            mkdir /run/home
            mount --no-canonicalize --bind home /run/home
            chown "$0" /run/home
            HOME=/run/home exec setpriv --reuid "$0" --regid "$0" --clear-groups /run/helper serve' 65534 &
        echo $! >group
        ;;
    pause | hibernate) kill -s STOP -- "-$(cat group)" ;;
    stop) kill -s KILL -- "-$(cat group)" && rm group ;;
esac
