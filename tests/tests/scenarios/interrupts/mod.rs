//! Interrupting and aborting from another thread, and the reason for an abort.

mod handles;
mod support;
mod waits;
