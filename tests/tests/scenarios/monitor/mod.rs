//! Snapshots of a running process.
