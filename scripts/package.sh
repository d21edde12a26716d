# shellcheck shell=bash
# Builds the Debian package.

# Prints the package's path.
build_package() (
    set -e
    umask 022
    local binary compression work=$TARGET/deb/work
    local root=$work/debian/tmp
    [[ $# == 0 || ($# == 2 && $1 == --binary) ]] || { usage >&2 && exit 2; }
    install_packages "${PACKAGING_PACKAGES[@]}"
    rm -rf "$TARGET/deb"
    mkdir -p "$root"/{DEBIAN,usr/share/doc/porthole}
    if (($# == 0)); then
        install_packages "${BUILD_PACKAGES[@]}"
        # The same command as the benchmarks use, so that both share one build.
        cargo build --locked --release --workspace --bin porthole --bin rig
        write_crate_notices | gzip -9 --no-name >"$root/usr/share/doc/porthole/crates.gz"
        binary=$TARGET/release/porthole compression=(-Zxz)
    else
        binary=$(cd "$CALLED_FROM" && realpath -e "$2")
        compression=(-Zzstd -z1)
    fi
    add_files "$binary" "$root"
    [[ $(dpkg --print-architecture) != amd64 ]] || add_base_image "$root/usr/share/porthole/image"
    add_control_files "$work" "$root"
    dpkg-deb --root-owner-group "${compression[@]}" --build "$root" "$TARGET/deb" >&2
    rm -rf "$work"
    echo "$TARGET"/deb/*.deb
)

add_files() {
    local binary=$1 root=$2
    local share=$root/usr/share porthole=$root/usr/bin/porthole
    mkdir -p "$root/usr/bin" "$share"/{man/man1,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    strip --remove-section .comment -o "$porthole" "$binary"
    chmod 755 "$porthole"
    install -D -m 644 -t "$root/etc/porthole" config/examples/porthole.toml
    install -D -m 644 -t "$root/usr/lib/systemd/system" packaging/systemd/*
    install -D -m 644 -t "$share/doc/porthole" packaging/debian/copyright README.md
    install -D -m 644 -t "$share/doc/porthole/docs" docs/*
    install -D -m 644 -t "$share/doc/porthole/examples" config/examples/agent.toml packaging/examples/porthole.apparmor
    install -D -t "$share/doc/porthole/examples" packaging/examples/podman-hook
    "$porthole" man "$share/man/man1" >/dev/null
    "$porthole" completions bash >"$share/bash-completion/completions/porthole"
    "$porthole" completions zsh >"$share/zsh/vendor-completions/_porthole"
    "$porthole" completions fish >"$share/fish/vendor_completions.d/porthole.fish"
    gzip -9 --no-name "$share"/man/man1/*
}

add_base_image() {
    local image
    install_packages "${IMAGE_PACKAGES[@]}"
    image=${PORTHOLE_TEST_IMAGE:-$(build_image)}
    install -D -m 644 -t "$1" "$image"/{kernel,root.img,sources}
    install -D -m 644 -t "$1/modules" "$image"/modules/*
    install -D -m 644 -t "$1/elf" "$image/elf/kernel"
    ln -s ../modules ../root.img "$1/elf"
}

# dpkg's tools expect to be run above a folder named debian, which holds the package's root.
add_control_files() (
    set -e
    local work=$1 root=$2 version libc sources
    install -t "$root/DEBIAN" packaging/debian/{postinst,prerm,postrm}
    cp packaging/debian/control "$work/debian"
    cd "$work"
    version=$("$root/usr/bin/porthole" --version)
    # dpkg sorts a pre-release before its release only with a tilde, as in 1.0.0~rc.1.
    version=$(tr - '~' <<<"${version#porthole }")
    cat >debian/changelog <<END
porthole ($version) unstable; urgency=medium

  * Porthole $version.

 -- $(sed -n 's/^Maintainer: //p' debian/control)  $(date --rfc-email --date "@${SOURCE_DATE_EPOCH:-$EPOCHSECONDS}")
END
    gzip -9 --no-name <debian/changelog >"$root/usr/share/doc/porthole/changelog.gz"
    dpkg-shlibdeps "$root/usr/bin/porthole"
    libc=$(dpkg-query --show --showformat '${source:Package} (= ${source:Version})' "libc6:$(dpkg --print-architecture)")
    sources=$({ echo "$libc" && find "$root/usr/share" -path '*/image/sources' -exec cat {} +; } | sort -u | paste -sd ,)
    dpkg-gencontrol "-Vporthole:Built-Using=$sources"
    cd "$root"
    find etc -type f -printf '/%p\n' >DEBIAN/conffiles
    find usr -type f | LC_ALL=C sort | xargs md5sum >DEBIAN/md5sums
)

# Prints the dependencies' licence notices, which most licences require to ship with a binary.
write_crate_notices() {
    local name version licence notices=(-iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'copyright*' -o -iname 'notice*')
    local list=(cargo tree --locked --edges 'normal,no-proc-macro' --prefix none --no-dedupe --format '{p} {l}')
    # Leave out Porthole's own crates, which are the only ones listed with a path.
    { "${list[@]}" --package porthole && "${list[@]}" --manifest-path plugins/Cargo.toml --workspace; } |
        grep -v -e ' (/' -e '^$' | sort -u | while read -r name version licence; do
        printf '\n======== %s %s: %s\n\n' "$name" "$version" "$licence"
        find "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${version#v}" -type f \( "${notices[@]}" \) ! -name '*.rs' -print0 |
            sort -z | xargs -0 -r cat
    done
}
