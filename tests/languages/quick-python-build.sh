# shellcheck shell=bash
# The settings with which the checks build the Python package. It is built three times, so nothing is
# optimised, and the builds share their dependencies. Source this in the repository's root.
export CARGO_TARGET_DIR=$PWD/target/python-build CARGO_INCREMENTAL=0
export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false
export MATURIN_PEP517_ARGS='--profile dev'
