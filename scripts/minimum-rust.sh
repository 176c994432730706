# shellcheck shell=bash
# Makes `cargo` that of the minimum Rust version, with the library for aarch64, or exits with status 77. It
# comes from conda-forge. Source this in the repository's root.
version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
toolchain=${XDG_CACHE_HOME:-$HOME/.cache}/ringway/rust-$version

# Without its dependencies, which are a C compiler.
if [ ! -e "$toolchain/complete" ]; then
    rm -rf "$toolchain"
    micromamba create --yes --quiet --no-deps --prefix "$toolchain" --override-channels --channel conda-forge \
        "rust=$version" rust-std-{"$(uname -m)",aarch64}"-unknown-linux-gnu=$version" ||
        { echo "$(basename "$0"): this needs micromamba, to get Rust $version from conda-forge" >&2; exit 77; }
    touch "$toolchain/complete"
fi

export PATH=$toolchain/bin:$PATH CARGO_TARGET_DIR=$PWD/target/minimum-rust
export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0
