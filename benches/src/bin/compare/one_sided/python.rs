//! Peers that run in Python: each end is a child process with a driver from `benches/drivers/`, whose
//! `driver.py` describes the commands. The child maps an arena of its parent's.

use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use ringway_benches::Result;
use ringway_benches::pages::Request;
use rustix::process::Pid;

use super::arena::Arena;
use super::lines::Lines;
use super::work::{Role, Work};
use super::{Initiator, Owner};
use crate::placement::Placement;
use crate::workload::Readings;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/drivers");

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Driver {
    /// The driver's name, without `.py`.
    pub(crate) module: &'static str,
    /// The library's settings, as environment variables.
    pub(crate) settings: &'static [(&'static str, &'static str)],
}

impl Driver {
    /// The interpreter is `RINGWAY_BENCH_PYTHON`, or else `python3` from `PATH`.
    fn interpreter(&self) -> Command {
        let python = std::env::var_os("RINGWAY_BENCH_PYTHON").unwrap_or("python3".into());
        let mut command = Command::new(python);
        command.arg("-B").env("PYTHONPATH", FOLDER).envs(self.settings.iter().copied());
        command
    }

    /// Whether there is an interpreter that can import the library.
    fn is_installed(&self) -> bool {
        let mut command = self.interpreter();
        command.args(["-c", &format!("import {}", self.module)]);
        command.output().is_ok_and(|output| output.status.success())
    }
}

struct DriverProcess {
    child: Child,
    lines: Lines<ChildStdout, ChildStdin>,
    arena: Arena,
}

impl DriverProcess {
    fn start(driver: &Driver, work: Work, role: Role) -> Result<Self> {
        let arena = Arena::new(work, role)?;
        let role = if role == Role::Owner { "owner" } else { "initiator" };
        let mut command = driver.interpreter();
        command.args(["-m", driver.module, role, &arena.path(), &work.page_size.to_string()]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (answers, commands) = child.stdout.take().zip(child.stdin.take()).ok_or("no pipes")?;
        Ok(Self { child, lines: Lines::new(answers, commands), arena })
    }

    /// Lets the child's threads use the cores that this thread may use.
    fn follow_placement(&self) -> Result {
        Placement::pass_on(Pid::from_child(&self.child))
    }
}

impl Drop for DriverProcess {
    fn drop(&mut self) {
        // A library's own shutdown can wait for the other end, which no longer polls.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(super) fn initiator(driver: &Driver, work: Work, address: &str) -> Result<Box<dyn Initiator>> {
    let mut process = DriverProcess::start(driver, work, Role::Initiator)?;
    process.lines.send(address)?;
    process.lines.expect("connected")?;
    Ok(Box::new(process))
}

/// Returns `None` if the library is not installed, or if its driver does not start and has said why.
pub(super) fn owner(driver: &Driver, work: Work) -> Result<Option<(Box<dyn Owner>, String)>> {
    if !driver.is_installed() {
        return Ok(None);
    }
    let mut process = DriverProcess::start(driver, work, Role::Owner)?;
    let Some(address) = process.lines.recv()? else { return Ok(None) };
    Ok(Some((Box::new(process), address)))
}

fn request_text(request: &Request) -> String {
    let text = |pages: &[usize]| Vec::from_iter(pages.iter().map(usize::to_string)).join(" ");
    format!("{},{}", text(&request.local), text(&request.remote))
}

impl Initiator for DriverProcess {
    fn transfer(&mut self, requests: &[Request]) -> Result<Readings> {
        self.follow_placement()?;
        let text = Vec::from_iter(requests.iter().map(request_text)).join(";");
        self.lines.send(&format!("{} {text}", requests[0].direction))?;
        let times = self.lines.recv()?.ok_or("the driver has died")?;
        times.split_whitespace().map(|word| Ok(word.parse()?)).collect()
    }

    fn read_at(&self, offset: usize, page: &mut [u8]) -> Result {
        self.arena.read_at(offset, page)
    }
}

impl Owner for DriverProcess {
    fn start_turn(&mut self) -> Result {
        self.follow_placement()?;
        self.lines.send("serve")?;
        self.lines.expect("serving")
    }

    fn end_turn(&mut self) -> Result {
        self.lines.send("stop")?;
        self.lines.expect("stopped")
    }

    fn read_at(&self, offset: usize, page: &mut [u8]) -> Result {
        self.arena.read_at(offset, page)
    }
}
