//! A view into a running process: its listeners, connections and pools.

/// Opts in if the environment asks for it. Every new listener and connection calls this.
pub(crate) fn start_from_environment() {}
