//! Checks this process's resource limits. Any other process started from the same shell has the same.

use std::fs;

use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::report::{DoctorReport, Severity};
use crate::memlock;
use crate::text::bytes;

/// The most that one end of a default `rdma://` connection locks.
const LOCKED_PER_CONNECTION: u64 = 384 << 10;
/// The kernel's default limit, which Ringway's defaults are made for.
const USUAL_MEMLOCK: u64 = 8 << 20;
/// Fewer file descriptors than this do not suffice for the standard streams, a listener and a connection.
const TOO_FEW_FDS: u64 = 16;
/// The usual soft limit on file descriptors.
const USUAL_FDS: u64 = 1024;
/// The defaults of `Config::ring_size` and `Config::max_message_size`.
const DEFAULT_RING: u64 = 128 << 10;
const DEFAULT_MAX_MESSAGE: u64 = 1 << 30;

pub(super) fn check_locked_memory(report: &mut DoctorReport) {
    let Some(current) = memlock::limit() else {
        return report.ok("memlock", "locked memory is not limited for this process");
    };
    let fix = match getrlimit(Resource::Memlock).maximum {
        None => "run `ulimit -l unlimited`".into(),
        Some(hard) if hard > current && hard >= USUAL_MEMLOCK => {
            format!("run `ulimit -l {}`", hard >> 10)
        }
        Some(_) => {
            "run `echo \"$USER - memlock unlimited\" | sudo tee /etc/security/limits.d/rdma.conf` \
                    and log in again; a service needs `LimitMEMLOCK=infinity`, and a container \
                    `--ulimit memlock=-1`"
                .to_string()
        }
    };
    let shown = bytes(current);
    let connections = current / LOCKED_PER_CONNECTION;
    if connections == 0 {
        let needed = bytes(LOCKED_PER_CONNECTION);
        let text =
            format!("the limit on locked memory is {shown}, and a connection needs up to {needed}");
        return report.problem(Severity::Failure, "memlock", text, fix);
    }
    let text = format!(
        "the limit on locked memory is {shown}: room for about {connections} connections, and a \
         bound on the largest message to send"
    );
    let severity = if current < USUAL_MEMLOCK { Severity::Warning } else { Severity::Note };
    report.problem(severity, "memlock", text, fix);
}

pub(super) fn check_file_descriptors(report: &mut DoctorReport) {
    let limit = getrlimit(Resource::Nofile);
    let current = limit.current.unwrap_or(u64::MAX);
    let text =
        format!("the limit on open descriptors is {current}, and each connection takes a few");
    let severity = match current {
        ..TOO_FEW_FDS => Severity::Failure,
        TOO_FEW_FDS..USUAL_FDS => Severity::Warning,
        USUAL_FDS => Severity::Note,
        _ => return report.ok("descriptors", format_args!("up to {current} may be open")),
    };
    let fix = match limit.maximum.filter(|&hard| hard > USUAL_FDS) {
        Some(hard) => format!("run `ulimit -n {hard}`"),
        None => {
            "run `sudo prlimit --pid $$ --nofile=65536`; a service needs `LimitNOFILE=65536`".into()
        }
    };
    report.problem(severity, "descriptors", text, fix);
}

/// Shared memory is made of memory files, and the limit on file size applies to those too.
pub(super) fn check_file_size(report: &mut DoctorReport) {
    let limit = getrlimit(Resource::Fsize);
    let Some(current) = limit.current.filter(|&current| current < DEFAULT_MAX_MESSAGE) else {
        return;
    };
    let fix = match limit.maximum {
        None => "run `ulimit -f unlimited`",
        Some(_) => {
            "run `sudo prlimit --pid $$ --fsize=unlimited`, which lifts `ulimit -f`; a service \
             needs `LimitFSIZE=infinity`"
        }
    };
    let ring_file = DEFAULT_RING + page_size() as u64;
    let (severity, effect) = if current < ring_file {
        (
            Severity::Failure,
            format!("a shm:// connection needs a memory file of {}", bytes(ring_file)),
        )
    } else {
        (Severity::Warning, "a message on shm:// cannot be longer than that".into())
    };
    let text = format!("the limit on file size is {}, and {effect}", bytes(current));
    report.problem(severity, "file size", text, fix);
}

pub(super) fn check_huge_pages(report: &mut DoctorReport) {
    const SETTING: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
    let setting = fs::read_to_string(SETTING).unwrap_or_default();
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let free = meminfo.lines().find_map(|line| line.strip_prefix("HugePages_Free:"));
    let free: u64 = free.and_then(|count| count.trim().parse().ok()).unwrap_or(0);
    // The file lists all modes, with the one in force between brackets.
    let mode = setting.split(['[', ']']).nth(1).unwrap_or("never");
    let mut text = format!("transparent huge pages: {mode}; {free} reserved ones are free");
    if free > 0 {
        text += ", which a pool takes only with Config::pool_huge_pages";
    }
    if mode != "never" || free > 0 {
        return report.ok("huge pages", text);
    }
    let fix = format!(
        "for big buffers, run `echo madvise | sudo tee {SETTING}`, or `sudo sysctl vm.nr_hugepages=64` \
         and set Config::pool_huge_pages"
    );
    report.problem(Severity::Note, "huge pages", text, fix);
}
