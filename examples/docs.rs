//! Makes `cargo test` compile and run the code in the manual. `tests/getting_started.rs` checks the
//! one page that is not listed here and has Rust code.

macro_rules! pages {
    ($($name:ident: $path:literal),* $(,)?) => {$(
        #[cfg(doctest)]
        #[doc = include_str!($path)]
        struct $name;
    )*};
}

pages! {
    Readme: "../README.md",
    Closing: "../docs/closing.md",
    Completions: "../docs/completions.md",
    Deploying: "../docs/deploying.md",
    EventLoops: "../docs/event-loops.md",
    Guide: "../docs/guide.md",
    OneSided: "../docs/one-sided.md",
    Pubsub: "../docs/pubsub.md",
    Reconnecting: "../docs/reconnecting.md",
    Rpc: "../docs/rpc.md",
    RpcLayer: "../docs/rpc-layer.md",
    RpcLoad: "../docs/rpc-load.md",
    Sizing: "../docs/sizing.md",
    Structs: "../docs/structs.md",
    Tuning: "../docs/tuning.md",
}
