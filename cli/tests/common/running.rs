//! Commands that run in the background and talk to each other, and checks that run on every back end.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStderr, Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::{Folder, json, ringway, shell, text};

/// Only a hang takes this long.
const HANG_TIMEOUT: Duration = Duration::from_secs(120);

#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(start.elapsed() < HANG_TIMEOUT, "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A command that is killed if the test ends first.
pub(crate) struct Running {
    pub(crate) child: Child,
    stderr: BufReader<ChildStderr>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        Self { stderr: BufReader::new(child.stderr.take().unwrap()), child }
    }

    /// Starts `ringway COMMAND --listen ADDRESS`, and returns the address that it has bound.
    pub(crate) fn listen(command: &str, address: &str, out: impl Into<Stdio>) -> (Self, String) {
        let mut listener = Self::start(ringway(&[command, "--listen", address]).stdout(out));
        let line = listener.line();
        let address = line.strip_prefix("listening at ").unwrap_or_else(|| panic!("{line}"));
        (listener, address.trim().to_owned())
    }

    /// The next line of standard error.
    pub(crate) fn line(&mut self) -> String {
        let mut line = String::new();
        self.stderr.read_line(&mut line).unwrap();
        line
    }

    /// Waits for the command to end. Returns its exit status, and the rest of its standard error.
    pub(crate) fn end(mut self) -> (Option<i32>, String) {
        let status = wait_for("the command to end", || self.child.try_wait().unwrap());
        let mut rest = String::new();
        self.stderr.read_to_string(&mut rest).unwrap();
        (status.code(), rest)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// `ringway` with the words of `line` as its arguments.
pub(crate) fn command(line: &str) -> Command {
    ringway(&line.split_whitespace().collect::<Vec<_>>())
}

#[track_caller]
pub(crate) fn succeed(line: &str) -> Output {
    let output = command(line).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    output
}

#[track_caller]
pub(crate) fn fail(line: &str, status: i32, words: &str) {
    let output = command(line).output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{line}: {output:?}");
    assert!(text(&output.stderr).contains(words), "{line}: {output:?}");
}

pub(crate) fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// Runs a short bench and a ping against one listener, and returns the bench's report.
pub(crate) fn bench_and_ping(address: &str, options: &str) -> Value {
    let (mut listener, address) = Running::listen("bench", address, Stdio::null());
    let report = json(&succeed(&format!("bench {address} {options} -s 61,100K -d 20ms --json")));
    let mut messages = 0.0;
    assert_eq!(report["peer_has_plain"], true);
    for table in ["/round_trip", "/stream", "/plain/round_trip", "/plain/stream"] {
        let rows = report.pointer(table).unwrap().as_array().unwrap();
        assert!(rows.iter().map(|row| &row["size"]).eq([61, 102_400].iter()), "{report:#}");
        assert!(rows.iter().all(|row| number(&row["count"]) > 0.0), "{report:#}");
        messages += rows.iter().map(|row| number(&row["count"])).sum::<f64>();
    }
    let times = ["min", "p50", "p99", "max"].map(|key| number(&report["round_trip"][0]["ns"][key]));
    assert!(times[0] > 0.0 && times.is_sorted(), "{times:?}");
    let line = listener.line();
    let checked = line.split_once("done, ").and_then(|(_, rest)| rest.split(' ').next());
    assert!(checked.is_some_and(|count| count.parse::<f64>().unwrap() >= messages), "{line}");

    let ping = text(&succeed(&format!("ping {address} -c 3 -i 1ms -t 2m")).stdout);
    assert!(ping.contains("reply 3: ") && ping.contains("3 intact"), "{ping}");
    assert!(listener.line().contains("done, 3 messages"));
    report
}

pub(crate) fn pipe_a_file(address: &str, options: &str, len: usize) {
    let folder = Folder::new();
    let from = folder.path().join("from");
    let to = folder.path().join("to");
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut data);
    fs::write(&from, data).unwrap();
    let (listener, address) = Running::listen("pipe", address, File::create(&to).unwrap());
    let mut sender = command(&format!("pipe {address} {options}"));
    assert_eq!(
        Running::start(sender.stdin(File::open(&from).unwrap())).end(),
        (Some(0), "".into())
    );
    // This is checked before the listener has ended: the sender's success alone means that all is written.
    let [sent, written] = [from, to].map(|path| shell(&format!("cksum <'{}'", path.display())));
    assert_eq!(sent, written);
    assert_eq!(listener.end(), (Some(0), "".into()));
}

/// Kills one end of a pipe whose input is open and silent, then the other end of another.
pub(crate) fn crash_each_end_of_a_pipe(address: &str) {
    for victim in 0..2 {
        let (mut listener, address) = Running::listen("pipe", address, Stdio::piped());
        let mut sender = Running::start(ringway(&["pipe", &address]).stdin(Stdio::piped()));
        sender.child.stdin.as_mut().unwrap().write_all(b"part").unwrap();
        listener.child.stdout.as_mut().unwrap().read_exact(&mut [0; 4]).unwrap();
        let mut ends = vec![listener, sender];
        drop(ends.remove(victim));
        let (status, stderr) = ends.remove(0).end();
        assert!(
            status == Some(5) && stderr.starts_with("ringway: "),
            "{victim}: {status:?} {stderr}"
        );
    }
}

/// A free port on the device under test.
pub(crate) fn rdma_address() -> String {
    let ip = std::env::var("RINGWAY_TEST_RDMA").expect("RINGWAY_TEST_RDMA: run scripts/test");
    format!("rdma://{}", std::net::SocketAddr::new(ip.parse().unwrap(), 0))
}
