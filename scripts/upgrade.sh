# shellcheck shell=bash
# Runs the test of an upgrade from the last release.

RELEASE=c5fa4d5

run_upgrade_test() {
    local released='' test=with_the_release_a_reload image runner
    while (($#)); do
        case $1 in
            --released) released=$(cd "$CALLED_FROM" && realpath -e "${2:?--released takes a file}") && shift ;;
            --write-fixtures) test=with_the_release_write_fixtures ;;
            *) usage >&2 && exit 2 ;;
        esac
        shift
    done
    install_packages "${BUILD_PACKAGES[@]}" "${RUN_PACKAGES[@]}" "${IMAGE_PACKAGES[@]}" "${TEST_PACKAGES[@]}"
    image=$(build_image)
    [[ $released ]] || released=$(build_release)
    runner=$(printf "'%s'," "${AS_ROOT[@]}" env "PORTHOLE_TEST_IMAGE=$image" "PORTHOLE_TEST_RELEASED=$released")
    cargo test --locked --workspace --test system --config "target.'cfg(unix)'.runner=[$runner]" -- --ignored "$test"
}

# Builds the last release from git's history, and prints its binary's path.
build_release() (
    set -e
    local folder=$TARGET/released-$RELEASE
    if [[ ! -x $folder/porthole ]]; then
        rm -rf "$folder"
        mkdir -p "$folder/source"
        git archive --output "$folder/source.tar" "$RELEASE"
        cd "$folder/source"
        tar -xf ../source.tar
        # The build shares the target folder, to reuse the dependencies. Change the version, or Cargo would confuse the
        # release's crates with the checkout's.
        sed -i '/^\[workspace.package\]/,/^version/s/^\(version = ".*\)"/\1+released"/' Cargo.toml
        cargo update --workspace >&2
        # There are no examples, but --examples enables the same features of dependencies as a test build does.
        cargo build --locked --workspace --bin porthole --examples --target-dir "$TARGET" >&2
        cp "$TARGET/debug/porthole" "$folder/draft"
        mv "$folder/draft" "$folder/porthole"
    fi
    echo "$folder/porthole"
)
