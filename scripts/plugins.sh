# shellcheck shell=bash
# Builds the shipped plugins. Their wasm is committed, so that building Porthole needs no wasm target.

SHIPPED_PLUGINS=(api-key aws-sigv4 git-guard github-app oauth2 sign-in)
WASM=wasm32-unknown-unknown

# Git keeps no modification times, so digests of the sources and the wasm show whether the wasm is out of date.
plugin_digests() (
    cd plugins || exit
    find Cargo.toml Cargo.lock wit sdk "${SHIPPED_PLUGINS[@]}" dist/*.wasm -type f | LC_ALL=C sort | xargs sha256sum
)

check_plugins_are_current() {
    plugin_digests | diff plugins/dist/SHA256SUMS - >&2 ||
        fail "plugins/dist is older than its source: run ./dev plugins, and commit the result"
}

add_wasm_target() {
    [[ -d $(rustc --print target-libdir --target $WASM) ]] || rustup target add $WASM ||
        fail "Rust has no $WASM target, and rustup could not add it"
}

build_plugins() {
    add_wasm_target
    local name sysroot flags
    sysroot=$(rustc --print sysroot)
    # wasm-component-ld, which ships with Rust, wraps the module as a component. Remapping keeps local paths out of the wasm.
    # With an initial heap, most plugin calls need not grow their memory, which costs two system calls.
    flags=(-Clinker=wasm-component-ld -Clinker-flavor=wasm-ld -Clink-arg=--initial-heap=131072
        "--remap-path-prefix=$sysroot=rust" "--remap-path-prefix=$PWD=porthole")
    for name in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*; do
        flags+=("--remap-path-prefix=$name=crates")
    done
    CARGO_ENCODED_RUSTFLAGS=$(IFS=$'\x1f' && echo "${flags[*]}") \
        cargo build --release --manifest-path plugins/Cargo.toml --target $WASM --target-dir "$TARGET/plugins-wasm"
    for name in "${SHIPPED_PLUGINS[@]}"; do
        install -m 644 "$TARGET/plugins-wasm/$WASM/release/${name//-/_}.wasm" "plugins/dist/$name.wasm"
    done
    plugin_digests >plugins/dist/SHA256SUMS
}

# Builds the projects that `porthole plugin new` creates, as a user would, and puts the wasm among the tests' tools.
build_new_plugins() (
    set -e
    local tools=$1 projects=$TARGET/new-plugins porthole=$TARGET/debug/porthole lock=$PWD/plugins/Cargo.lock
    rm -rf "$projects"
    "$porthole" plugin new "$projects/rust-signer" >/dev/null
    "$porthole" plugin new "$projects/python-signer" --language python >/dev/null

    cd "$projects/python-signer"
    "$tools/venv/bin/componentize-py" -d wit -w plugin componentize --stub-wasi app -o "$tools/python-signer.wasm"
    cd "$projects/rust-signer"
    add_wasm_target
    cp "$lock" .
    cargo build --release --target-dir "$TARGET/plugins-wasm"
    cp "$TARGET/plugins-wasm/$WASM/release/rust_signer.wasm" "$tools"
)
