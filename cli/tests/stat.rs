//! `ringway stat`, against the two ends of a `ringway pipe`.

mod common;

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use common::running::{Running, command, fail, number, succeed, wait_for};
use common::{BINARY, json, shell, text};
use serde_json::Value;

/// Moves this thread, and so the commands that it starts, to a network namespace of its own.
fn isolate() -> bool {
    // SAFETY: the call takes no pointers.
    let is_isolated = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
    if !is_isolated {
        ringway_tests::not_run("only root can make a network namespace");
    }
    is_isolated
}

/// A pipe whose listener has opted in, and whose sender has not.
struct Pipe {
    listener: Running,
    sender: Running,
}

impl Pipe {
    fn start() -> Self {
        let mut listen = command("pipe --listen shm://demo");
        let mut listener = Running::start(listen.env("RINGWAY_STAT", "1").stdout(Stdio::piped()));
        listener.line();
        let mut send = command("pipe shm://demo");
        let sender = Running::start(send.env_remove("RINGWAY_STAT").stdin(Stdio::piped()));
        let mut pipe = Self { listener, sender };
        pipe.carry(100);
        pipe
    }

    fn carry(&mut self, len: usize) {
        self.sender.child.stdin.as_mut().unwrap().write_all(&vec![0; len]).unwrap();
        self.listener.child.stdout.as_mut().unwrap().read_exact(&mut vec![0; len]).unwrap();
    }

    fn pid(&self) -> u32 {
        self.listener.child.id()
    }
}

#[test]
fn the_list_has_the_processes_that_have_opted_in() {
    if !isolate() {
        return;
    }
    let output = command("stat").output().unwrap();
    assert!(output.status.success() && output.stdout.is_empty(), "{output:?}");
    assert!(text(&output.stderr).contains("RINGWAY_STAT=1"), "{output:?}");

    let pipe = Pipe::start();
    let table = text(&succeed("stat -i 1ms").stdout);
    let [header, row] = table.lines().collect::<Vec<_>>()[..] else { panic!("{table}") };
    assert!(header.starts_with("PID") && row.starts_with(&format!("{} ", pipe.pid())), "{table}");
    let list = json(&succeed("stat -i 1ms --json"));
    let [process] = &list["processes"].as_array().unwrap()[..] else { panic!("{list:#}") };
    assert_eq!((&process["pid"], &process["program"]), (&pipe.pid().into(), &"ringway".into()));
    assert_eq!(process["connection_count"], 1);
}

#[test]
fn a_process_is_shown_with_its_peer_and_its_memory_adds_up() {
    if !isolate() {
        return;
    }
    let pipe = Pipe::start();
    let tables = text(&succeed(&format!("stat {} -i 1ms", pipe.pid())).stdout);
    let peer = format!("shm://demo (pid {})", pipe.sender.child.id());
    assert!(tables.contains("1 connection,") && tables.contains(&peer), "{tables}");
    let tables = text(&succeed(&format!("stat {} -i 1ms --top 0", pipe.pid())).stdout);
    assert!(tables.contains("and 1 more") && !tables.contains(&peer), "{tables}");

    let process = json(&succeed(&format!("stat {} -i 1ms --json", pipe.pid())));
    let conn = &process["connections"][0];
    assert_eq!((&conn["backend"], &conn["peer"]), (&"shm".into(), &"shm://demo".into()));
    assert_eq!(conn["stats"]["bytes_received"], 100);
    assert_eq!(conn["pool"], process["pools"][0]["id"]);
    assert!(number(&conn["memory_bytes"]) > 0.0 && conn["memory_bytes"] == process["memory_bytes"]);
}

#[test]
fn watching_gives_the_rates_of_each_interval_until_the_process_ends() {
    if !isolate() {
        return;
    }
    let mut pipe = Pipe::start();
    let line = format!("stat {} --watch --json -i 10ms", pipe.pid());
    let mut watcher = Running::start(command(&line).stdout(Stdio::piped()));
    let mut lines = BufReader::new(watcher.child.stdout.take().unwrap()).lines();
    let mut next = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();
    assert_eq!(next()["per_second"]["bytes_received"], 0.0);

    pipe.carry(1000);
    let mut bytes = 0.0;
    wait_for("all bytes to be counted", || {
        let process = next();
        bytes += number(&process["per_second"]["bytes_received"]) * number(&process["seconds"]);
        (process["connections"][0]["stats"]["bytes_received"] == 1100).then_some(())
    });
    assert_eq!(bytes.round(), 1000.0);

    drop(pipe);
    lines.for_each(drop);
    let (status, stderr) = watcher.end();
    assert!(status == Some(5) && stderr.contains("has ended"), "{status:?} {stderr}");
}

#[test]
fn a_process_that_cannot_be_asked_gives_the_remedy_and_a_status() {
    if !isolate() {
        return;
    }
    let pipe = Pipe::start();
    let pid = pipe.pid();
    fail(&format!("stat {}", pipe.sender.child.id()), 4, "RINGWAY_STAT=1");
    fail("stat 99999999", 2, "no such process");

    // Another user may not enter the binary's folder, so it runs the binary as its standard input.
    let mut as_nobody = Command::new("setpriv");
    as_nobody.args(["--reuid=65534", "--regid=65534", "--clear-groups", "/proc/self/fd/0", "stat"]);
    as_nobody.arg(pid.to_string()).stdin(std::fs::File::open(BINARY).unwrap());
    let (status, stderr) = Running::start(&mut as_nobody).end();
    assert!(status == Some(3) && stderr.contains("as root"), "{status:?} {stderr}");

    shell(&format!("kill -STOP {pid}"));
    let is_stopped = || shell(&format!("cat /proc/{pid}/status")).contains("(stopped)");
    wait_for("the listener to stop", || is_stopped().then_some(()));
    fail(&format!("stat {pid}"), 4, "kill -CONT");
    fail("stat", 0, "kill -CONT");
    assert_eq!(json(&succeed("stat --json"))["unanswered"][0]["pid"], pid);
}
