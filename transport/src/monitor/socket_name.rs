//! The names of the abstract sockets on which processes answer, and finding them.
//!
//! Anyone can take any name, so a name is only a hint: the kernel's credentials say whose socket it is.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};

use rustix::net::SocketAddrUnix;

use crate::error::{ErrorContext, Result};
use crate::sys::linux::process::unique;

const PREFIX: &str = "ringway-stat/";

/// The table of the sockets in the caller's network namespace.
pub(super) const OWN_TABLE: &str = "/proc/thread-self/net/unix";

/// `__SO_ACCEPTCON`, as the table's column of flags has it. Accepted sockets show their listener's name too.
const LISTENING: &str = "00010000";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SocketName {
    /// The process's id in its own PID namespace.
    pub(super) pid: u32,
    suffix: Option<u64>,
}

impl SocketName {
    pub(super) fn usual(pid: u32) -> Self {
        Self { pid, suffix: None }
    }

    /// For when the usual name is taken, by another user or by a process of another PID namespace.
    pub(super) fn random(pid: u32) -> Self {
        Self { pid, suffix: Some(unique()) }
    }

    pub(super) fn address(self) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(self.to_string().as_bytes()).expect("the name is short")
    }

    /// The names on which someone listens, according to `table`, which has the form of /proc/net/unix.
    pub(super) fn list(table: &str) -> Result<BTreeSet<Self>> {
        let action = format!("read {table}");
        let mut names = BTreeSet::new();
        for line in BufReader::new(File::open(table).cannot(&action)?).split(b'\n') {
            names.extend(Self::from_table_line(&line.cannot(&action)?));
        }
        Ok(names)
    }

    fn from_table_line(line: &[u8]) -> Option<Self> {
        let mut columns = str::from_utf8(line).ok()?.split_ascii_whitespace();
        if columns.nth(3)? != LISTENING {
            return None;
        }
        let name = columns.nth(3)?.strip_prefix('@')?.strip_prefix(PREFIX)?;
        let (pid, suffix) = match name.split_once('/') {
            Some((pid, suffix)) => (pid, Some(u64::from_str_radix(suffix, 16).ok()?)),
            None => (name, None),
        };
        Some(Self { pid: pid.parse().ok()?, suffix })
    }
}

impl fmt::Display for SocketName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.suffix {
            Some(suffix) => write!(f, "{PREFIX}{}/{suffix:016x}", self.pid),
            None => write!(f, "{PREFIX}{}", self.pid),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listening_sockets_with_our_names_are_found() {
        let find = |flags: &str, name: &str| {
            let line = format!("00000000a1b2c3d4: 00000002 00000000 {flags} 0001 01  4242 {name}");
            SocketName::from_table_line(line.as_bytes()).map(|name| name.to_string())
        };
        for name in ["ringway-stat/7", "ringway-stat/7/00000000000000ff"] {
            assert_eq!(find("00010000", &format!("@{name}")).as_deref(), Some(name));
        }
        assert_eq!(find("00000000", "@ringway-stat/7"), None);
        for name in ["", "ringway-stat/7", "@ringway/7", "@ringway-stat/x", "@ringway-stat/7/"] {
            assert_eq!(find("00010000", name), None, "{name}");
        }
    }
}
