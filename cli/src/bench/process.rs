//! The peer that `bench` starts as a child process when it is given no address, and core pinning.
//!
//! The peer never outlives its parent: the kernel kills it when the parent dies.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use ringway::Address;
use ringway_cli::floor::Floor;
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::options::Args;
use crate::exit::{Failure, Result, Status};
use crate::text::ranges;

pub(crate) struct ChildPeer(Child);

impl ChildPeer {
    /// Starts a peer that listens at `address`, and returns the address that it has bound. Call this on
    /// the main thread, since the kernel kills the peer when the thread that started it ends.
    pub(crate) fn start(
        address: &Address,
        args: &Args,
        floor: Option<&Floor>,
    ) -> Result<(Self, Address)> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench", "--listen", address.as_str(), "--parent"]);
        command.arg(std::process::id().to_string()).stdin(Stdio::null()).stdout(Stdio::piped());
        command.args(args.access.to_arguments());
        if let Some(core) = args.cores.get(1) {
            command.arg(format!("--cores={core}"));
        }
        if let Some(floor) = floor {
            command.arg("--floor").arg(floor.path());
        }
        let mut peer = Self(command.spawn().map_err(|cause| {
            Failure::new(Status::Failed, format_args!("cannot start the peer process: {cause}"))
        })?);
        let mut lines = BufReader::new(peer.0.stdout.take().expect("piped above")).lines();
        match lines.next() {
            Some(line) => Ok((peer, line?.parse()?)),
            // A peer that exits with a status has already printed why, on the standard error that we share.
            None => Err(match peer.0.wait()?.code() {
                Some(2) => Failure::silent(Status::Usage),
                Some(3) => Failure::silent(Status::Unavailable),
                Some(_) => Failure::silent(Status::Failed),
                None => Failure::new(Status::Lost, "the peer process was killed"),
            }),
        }
    }
}

impl Drop for ChildPeer {
    fn drop(&mut self) {
        // These fail only if it is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// In a [`ChildPeer`]: has the kernel kill this process when `parent` dies.
pub(crate) fn die_with_parent(parent: u32) -> Result {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(std::io::Error::from)?;
    // The parent may have died before that took effect.
    if Pid::as_raw(getppid()) as u32 != parent {
        return Err(Failure::silent(Status::Lost));
    }
    Ok(())
}

/// Checks `--cores`: at most `max_count` cores, all of which this process may use.
pub(crate) fn check_cores(cores: &[usize], max_count: usize) -> Result {
    let usage = |text: String| Err(Failure::new(Status::Usage, text));
    if cores.len() > max_count {
        return usage(
            "--cores takes one core, and a second only for the command's own peer".into(),
        );
    }
    let set = sched_getaffinity(None).map_err(std::io::Error::from)?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect();
    match cores.iter().find(|core| !allowed.contains(core)) {
        Some(core) => {
            usage(format!("core {core} is not one of ours, which are {}", ranges(&allowed)))
        }
        None => Ok(()),
    }
}

/// Pins only the calling thread. The library's background thread, if it is running already, stays unpinned.
pub(crate) fn pin(core: Option<usize>) -> Result {
    let Some(core) = core else { return Ok(()) };
    let mut set = CpuSet::new();
    set.set(core);
    Ok(sched_setaffinity(None, &set).map_err(std::io::Error::from)?)
}
