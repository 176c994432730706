//! What /proc says about another process.

/// Some lines of /proc/PID/status.
pub(super) struct ProcessStatus {
    /// The effective user.
    pub(super) uid: u32,
    /// The process's id in its own PID namespace.
    pub(super) inner_pid: u32,
    /// Differs from the id that was asked about if that is a thread's.
    pub(super) thread_group: u32,
    /// By a signal.
    pub(super) is_stopped: bool,
    /// It has exited, and its parent has not waited for it yet.
    pub(super) has_exited: bool,
}

impl ProcessStatus {
    /// `None` if the process is gone or hidden, or if /proc is that of another PID namespace.
    pub(super) fn read(pid: u32) -> Option<Self> {
        let own_pid = std::fs::read_link("/proc/self").ok()?;
        if own_pid.to_str()? != std::process::id().to_string() {
            return None;
        }
        let bytes = std::fs::read(format!("/proc/{pid}/status")).ok()?;
        // The first line has the process's name, which need not be UTF-8.
        let text = String::from_utf8_lossy(&bytes);
        let values = |key: &str| {
            text.lines().find_map(|line| line.strip_prefix(key)).map(str::split_whitespace)
        };
        let state = values("State:")?.next()?;
        Some(Self {
            uid: values("Uid:")?.nth(1)?.parse().ok()?,
            inner_pid: values("NSpid:").and_then(|ids| ids.last()?.parse().ok()).unwrap_or(pid),
            thread_group: values("Tgid:")?.next()?.parse().ok()?,
            is_stopped: state == "T",
            has_exited: state == "Z",
        })
    }
}
