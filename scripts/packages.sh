# shellcheck shell=bash disable=SC2034
# Lists the Debian packages that each task needs, and installs them.

BUILD_PACKAGES=(gcc libc6-dev ca-certificates)
RUN_PACKAGES=(bubblewrap e2fsprogs qemu-system-x86 curl)
IMAGE_PACKAGES=(curl e2fsprogs lz4 xz-utils zstd)
CLUSTER_PACKAGES=(jq postgresql)
PACKAGING_PACKAGES=(binutils dpkg-dev)
TEST_PACKAGES=(apache2-utils bind9-dnsutils busybox chromium chromium-driver chromium-headless-shell default-jdk-headless
    docker-registry dropbear-bin fonts-dejavu-core git iproute2 jq libjgit-java libnss3-tools nftables openssh-client openssl
    pebble postgresql python3-venv rsync skopeo sudo systemd tinyproxy-bin umoci zstd)
OTHER_BROWSER_PACKAGES=(firefox-esr glib-networking webkit2gtk-driver xvfb)
BENCH_PACKAGES=(binutils caddy cmake g++ haproxy iproute2 make nftables nginx openssl postgresql procps python3-venv squid-openssl umoci)

AS_ROOT=()
if ((EUID != 0)); then
    AS_ROOT=(sudo)
fi

fail() {
    echo "dev: $*" >&2
    exit 1
}

is_installed() {
    # Either busybox package will do, and installing one would remove the other.
    [[ $1 == busybox ]] && command -v busybox >/dev/null && return
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

update_package_lists() {
    # Any unreachable source fails the whole update, so ignore failures. The install fails if that source was needed.
    "${AS_ROOT[@]}" apt-get update -qq >&2 || true
}

install_packages() {
    [[ ! ${DEV_SKIP_PACKAGES:-} ]] || return 0
    command -v apt-get >/dev/null ||
        fail "there is no apt-get. Install your system's equivalents of these Debian packages, and set DEV_SKIP_PACKAGES=1: $*"
    ((EUID == 0)) || command -v sudo >/dev/null || fail "run this as root, or install sudo"
    local package missing=()
    while read -r package; do
        is_installed "$package" || missing+=("$package")
    done < <(printf '%s\n' "$@" | sort -u)
    ((${#missing[@]})) || return 0

    echo "Installing these system packages: ${missing[*]}" >&2
    update_package_lists
    "${AS_ROOT[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2 ||
        fail "apt could not install all of those Debian packages. Install their equivalents, and set DEV_SKIP_PACKAGES=1"
}
