# shellcheck shell=bash
# Builds, runs and lints the benchmarks and the proxies that they compare Porthole with.

run_benchmarks() {
    install_packages "${BUILD_PACKAGES[@]}" "${RUN_PACKAGES[@]}" "${IMAGE_PACKAGES[@]}" "${BENCH_PACKAGES[@]}"
    build_image >/dev/null
    install_tools >/dev/null
    install_mitmproxy
    cargo build --locked --release --workspace --bin porthole --bin rig
    cargo build --locked --release --manifest-path benches/pingora/Cargo.toml --target-dir "$TARGET/bench"
    "${AS_ROOT[@]}" unshare --net --mount env PATH="$PATH" /usr/bin/python3 -B -m benches.suite "$TARGET" "$@"
}

lint_benchmarks() (
    set -e
    local tools
    tools=$(install_tools)
    install_mitmproxy
    "$tools/venv/bin/ruff" check --no-cache benches
    "$tools/venv/bin/ruff" format --no-cache --check benches
    "$tools/venv/bin/mypy" --strict --cache-dir /dev/null --python-executable "$TARGET/bench/venv/bin/python" \
        --follow-imports silent benches/suite benches/peers
    cargo fmt --check --manifest-path benches/pingora/Cargo.toml
    cargo clippy --locked --manifest-path benches/pingora/Cargo.toml --target-dir "$TARGET/bench" -- --deny warnings
)

install_mitmproxy() {
    mkdir -p "$TARGET/bench"
    refresh_tools "$TARGET/bench" mitmproxy benches/requirements.txt >&2
}

install_mitmproxy_tools() {
    /usr/bin/python3 -m venv "$1/venv"
    "$1/venv/bin/python" -m pip install --quiet --disable-pip-version-check --requirement benches/requirements.txt
}
