//! Makes `cargo test` compile and run the code in the manual.

macro_rules! pages {
    ($($name:ident: $path:literal),* $(,)?) => {$(
        #[cfg(doctest)]
        #[doc = include_str!($path)]
        struct $name;
    )*};
}

pages! {
    Readme: "../README.md",
    Completions: "../docs/completions.md",
    Deploying: "../docs/deploying.md",
    EventLoops: "../docs/event-loops.md",
    Guide: "../docs/guide.md",
    OneSided: "../docs/one-sided.md",
    Pubsub: "../docs/pubsub.md",
    Rpc: "../docs/rpc.md",
    RpcLoad: "../docs/rpc-load.md",
    RpcProtocol: "../docs/rpc-protocol.md",
    Tuning: "../docs/tuning.md",
}
