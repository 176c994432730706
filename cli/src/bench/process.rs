//! The command's own peer process, and the cores that the two run on.
//!
//! The peer never outlives its parent: the kernel kills it when the parent dies.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use ringway::Address;
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::floor::Floor;
use crate::exit::{Failure, Result, Status};
use crate::text::ranges;

pub(crate) struct OwnPeer(Child);

impl OwnPeer {
    /// Starts a listener at `address`, and tells where it listens. Call it on the main thread, since
    /// the peer dies with the thread that started it.
    pub(crate) fn start(
        address: &Address,
        core: Option<usize>,
        floor: Option<&Floor>,
    ) -> Result<(Self, Address)> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench", "--listen", address.as_str(), "--parent"]);
        command.arg(std::process::id().to_string()).stdin(Stdio::null()).stdout(Stdio::piped());
        if let Some(core) = core {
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
            // With a status, it has said why on the standard error that we share.
            None => Err(match peer.0.wait()?.code() {
                Some(2) => Failure::silent(Status::Usage),
                Some(3) => Failure::silent(Status::Unavailable),
                Some(_) => Failure::silent(Status::Failed),
                None => Failure::new(Status::Lost, "the peer process was killed"),
            }),
        }
    }
}

impl Drop for OwnPeer {
    fn drop(&mut self) {
        // These fail only if it is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The peer's half of [`OwnPeer::start`].
pub(crate) fn die_with(parent: u32) -> Result {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(std::io::Error::from)?;
    // The parent may have died before that took effect.
    if Pid::as_raw(getppid()) as u32 != parent {
        return Err(Failure::silent(Status::Lost));
    }
    Ok(())
}

pub(crate) fn check_cores(cores: &[usize], most: usize) -> Result {
    let usage = |text: String| Err(Failure::new(Status::Usage, text));
    if cores.len() > most {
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

/// Pins this thread alone, so the library's background thread stays free if it is running already.
pub(crate) fn pin(core: Option<usize>) -> Result {
    let Some(core) = core else { return Ok(()) };
    let mut set = CpuSet::new();
    set.set(core);
    Ok(sched_setaffinity(None, &set).map_err(std::io::Error::from)?)
}
