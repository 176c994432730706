//! Has `cargo test` compile and run the code in the manual.

#[cfg(doctest)]
#[doc = include_str!("../docs/rpc.md")]
struct Rpc;
