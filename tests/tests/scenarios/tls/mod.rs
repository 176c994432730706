//! What is particular to `tls://`, and to the stream of bytes that it shares with `tcp://`.

mod abort_reasons;
mod identities;
mod other_peers;
mod proxy;
mod stream;
mod support;
