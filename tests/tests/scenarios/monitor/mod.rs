//! Snapshots of a running process, and the application's own file descriptors in a poller.

mod watched_fds;
