//! Snapshots of a running process, and the application's own file descriptors in a poller.

mod queries;
mod serving;
mod snapshots;
mod support;
mod users;
mod watched_fds;
