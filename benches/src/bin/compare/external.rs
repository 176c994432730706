//! Peers that are external programs: UCX's `ucx_perftest`, and perftest. Neither writes nor reads its
//! payload, which favours them. Both print half a round trip, which is doubled here.

use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Duration;

use ringway_benches::Result;
use ringway_benches::pages::PAGES_PER_REQUEST;

use crate::workload::{BoxedEndpoint, Endpoint, Readings, Workload};

/// The longest that one run may take, in seconds.
const TIME_LIMIT: &str = "20";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Program {
    /// With these transports, and this family of tests: `tag`, `ucp_am` or `am`.
    Ucx { transports: &'static str, family: &'static str, host: String },
    /// One of perftest's programs, through rdma_cm. With `uses_events` it sleeps instead of spinning.
    Perftest { name: &'static str, uses_events: bool, host: String },
}

struct ProgramEndpoint {
    program: Program,
    cores: [usize; 2],
    /// It has given no figure, and is not tried again.
    has_failed: bool,
}

impl Program {
    fn name(&self) -> &'static str {
        match self {
            Self::Ucx { .. } => "ucx_perftest",
            Self::Perftest { name, .. } => name,
        }
    }

    /// An endpoint that runs the program, or `None` if that is not on `PATH`.
    pub(crate) fn find(&self, cores: [usize; 2]) -> Option<BoxedEndpoint> {
        let paths = std::env::var_os("PATH")?;
        let found = std::env::split_paths(&paths).any(|folder| folder.join(self.name()).is_file());
        found.then(|| {
            Box::new(ProgramEndpoint { program: self.clone(), cores, has_failed: false })
                as BoxedEndpoint
        })
    }
}

/// The device and port that have this IP address, as UCX names them, and its GID's index.
fn port_of(host: &str) -> Option<(String, u32)> {
    ringway::fabric::devices().ok()?.iter().find_map(|device| {
        device.ports().iter().find_map(|port| {
            let gid = port.gids().iter().rfind(|gid| gid.address().to_string() == host)?;
            Some((format!("{}:{}", device.name(), port.number()), gid.index()))
        })
    })
}

impl ProgramEndpoint {
    fn command(
        &self,
        core: usize,
        port: u16,
        workload: Workload,
        len: usize,
        count: u64,
    ) -> Command {
        let mut command = Command::new("timeout");
        command.args([TIME_LIMIT, "taskset", "-c", &core.to_string(), self.program.name()]);
        command.args(["-p", &port.to_string(), "-s", &len.to_string(), "-n", &count.to_string()]);
        match &self.program {
            Program::Ucx { transports, family, host } => {
                let test =
                    format!("{family}_{}", if workload == Workload::Stream { "bw" } else { "lat" });
                command.args(["-t", &test, "-w", &(count / 4).max(4).to_string(), "-f", "-v"]);
                command.env("UCX_TLS", transports).env("UCX_WARN_UNUSED_ENV_VARS", "n");
                if *transports == "tcp" {
                    command.env("UCX_NET_DEVICES", "lo");
                } else if *transports == "rc_verbs" {
                    // UCX's lowest layer: its upper one never finishes connecting on Soft-RoCE.
                    let (port, gid) = port_of(host).unwrap_or_default();
                    command.args(["-x", transports, "-d", &port]);
                    command.env("UCX_IB_GID_INDEX", gid.to_string());
                }
            }
            Program::Perftest { uses_events, .. } => {
                command.args(["-R", "-F"]);
                if *uses_events {
                    command.arg("-e");
                }
            }
        }
        command.stdin(Stdio::null()).stderr(Stdio::null());
        command
    }

    /// The nanoseconds per message, from the last line of figures.
    fn parse(&self, output: &str, workload: Workload) -> Option<f64> {
        let figures = |line: &str| -> Option<Vec<f64>> {
            let words = line.split([',', ' ', '\t']).filter(|word| !word.is_empty());
            words
                .map(|word| word.parse().ok())
                .collect::<Option<Vec<_>>>()
                .filter(|all| all.len() >= 5)
        };
        let figures = output.lines().rev().find_map(figures)?;
        Some(match (&self.program, workload) {
            (Program::Ucx { .. }, Workload::Stream) => 1e9 / figures.last()?,
            (Program::Ucx { .. }, _) => 2e3 * figures[3],
            // From MiB/s, which has more digits than the message rate.
            (Program::Perftest { .. }, Workload::Stream) => {
                1e9 * figures[0] / (figures[3] * f64::from(1 << 20))
            }
            (Program::Perftest { .. }, _) => 2e3 * figures.get(5)?,
        })
    }
}

impl Endpoint for ProgramEndpoint {
    fn run_client(&mut self, workload: Workload, len: usize, count: u64) -> Result<Readings> {
        if workload == Workload::Pages {
            // A stream with one message for each page.
            let times = self.run_client(Workload::Stream, len, count * PAGES_PER_REQUEST as u64)?;
            return Ok(times.iter().map(|time| time * PAGES_PER_REQUEST as f64).collect());
        }
        if self.has_failed {
            return Ok(Readings::new());
        }
        let (Program::Ucx { host, .. } | Program::Perftest { host, .. }) = &self.program;
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let count = count.max(16);
        let mut server = self
            .command(self.cores[1], port, workload, len, count)
            .stdout(Stdio::null())
            .spawn()?;
        // The client fails at once until the server listens.
        let mut time = None;
        for attempt in 0..8 {
            std::thread::sleep(Duration::from_millis(30 << attempt));
            let output =
                self.command(self.cores[0], port, workload, len, count).arg(host).output()?;
            time = self.parse(&String::from_utf8_lossy(&output.stdout), workload);
            if time.is_some() || server.try_wait()?.is_some() {
                break;
            }
        }
        server.wait()?;
        self.has_failed = time.is_none();
        Ok(Readings::from_iter(time))
    }
}
