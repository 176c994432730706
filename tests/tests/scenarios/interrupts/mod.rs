//! Interrupting and aborting from another thread, and the reason for an abort.

mod handles;
mod raw_peers;
mod reactor;
mod reasons;
mod support;
mod waits;
