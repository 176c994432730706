//! `ringway bench` and `ringway ping`, as real processes.

mod common;

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use common::running::*;
use common::*;
use ringway::{Config, Connection, ErrorKind, Listener, Receiver, Sender};
use rustix::process::{Pid, Signal, kill_process};

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Part of /proc/PID/stat.
struct ProcessStat {
    state: String,
    parent: u32,
}

fn stat(pid: u32) -> Option<ProcessStat> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some(ProcessStat { state: fields.next()?.to_owned(), parent: fields.next()?.parse().ok()? })
}

/// The id of the peer that `parent` has started, once that has threads for the library and its client.
fn child_peer(parent: &Running) -> u32 {
    wait_for("the peer process", || {
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        let mut pids = names.filter_map(|name| name.to_str()?.parse().ok());
        let pid =
            pids.find(|&pid| stat(pid).is_some_and(|stat| stat.parent == parent.child.id()))?;
        (fs::read_dir(format!("/proc/{pid}/task")).ok()?.count() >= 3).then_some(pid)
    })
}

#[test]
fn with_no_address_it_measures_its_own_peer_and_draws_the_plot() {
    let folder = Folder::new();
    let plot = folder.path().join("plot.svg");
    let printed = text(&succeed(&format!("bench -d 10ms --plot {}", plot.display())).stdout);
    for words in ["shared memory", "P99.9", "1 MiB", "msg/s", "B/s", "DOORBELLS", "of rings"] {
        assert!(printed.contains(words), "no {words:?} in {printed}");
    }
    let two_cores = thread::available_parallelism().unwrap().get() > 1;
    assert_eq!(printed.contains("times a bare slot ring"), two_cores, "{printed}");
    let svg = fs::read_to_string(plot).unwrap();
    assert_eq!(svg.matches("<polyline").count(), 4, "{svg}");
    assert!(svg.ends_with("</svg>\n") && !svg.contains("NaN"), "{svg}");
}

#[test]
fn a_listener_serves_bench_and_ping_on_shm_and_tcp() {
    for (address, backend) in [("shm://", "shm"), ("tcp://127.0.0.1:0", "tcp")] {
        for options in ["", "--connections 5 --wait sleep"] {
            let report = bench_and_ping(address, options);
            assert_eq!(report["link"]["backend"], backend);
            assert!(report["floor"].is_null());
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_listener_serves_bench_and_ping_on_rdma_in_both_modes() {
    for (mode, connections) in [("write-ring", 1), ("send-receive", 2)] {
        let report = bench_and_ping(&rdma_address(), &format!("--mode {mode} -c {connections}"));
        assert_eq!(report["link"]["rdma"]["mode"], mode);
        assert_eq!(report["memory"]["locked"], true);
        assert!(number(&report["stream"][0]["doorbells_per_message"]) < 0.5, "{report:#}");
        if std::env::var_os("RINGWAY_TEST_GUEST").is_some() {
            assert_eq!(report["link"]["rdma"]["soft_roce"], true);
        }
    }
}

#[test]
fn of_the_paths_that_borrow_only_send_copies() {
    for (path, copies) in [("reserve", 0.0), ("send", 1.0), ("batch", 0.0), ("pooled", 0.0)] {
        let line = format!("bench -s 100 -d 5ms --path {path} --ring-size 8K --json");
        let report = json(&succeed(&line));
        assert_eq!(report["stream"][0]["path"], path);
        assert_eq!(report["link"]["ring_size"], 8192);
        assert!(report["plain"].is_null());
        for table in ["round_trip", "stream"] {
            assert_eq!(report[table][0]["copies_per_message"], copies, "{report:#}");
        }
    }
}

#[test]
fn the_plain_tables_follow_those_of_the_paths_that_copy_nothing() {
    let printed = text(&succeed("bench -s 100 -d 5ms").stdout);
    let rows = printed.lines().filter_map(|line| line.trim_start().strip_prefix("100 B"));
    let paths: Vec<_> = rows.filter_map(|row| row.split_whitespace().next()).collect();
    assert_eq!(paths, ["reserve", "batch", "plain", "plain"], "{printed}");
    assert!(!printed.contains("older release"), "{printed}");

    for (options, round_trips, streams) in
        [("--only stream", 0, 1), ("--only round-trip", 1, 0), ("--rate 1000", 1, 0)]
    {
        let report = json(&succeed(&format!("bench -s 100 -d 5ms {options} --json")));
        let rows = |table: &str| report["plain"][table].as_array().unwrap().len();
        assert_eq!([rows("round_trip"), rows("stream")], [round_trips, streams], "{options}");
    }
}

#[test]
fn both_ends_receive_owned_messages_on_the_plain_path_with_several_connections_too() {
    for connections in [1, 3] {
        let report = json(&succeed(&format!("bench -s 100 -d 5ms -c {connections} --json")));
        assert_eq!(report["peer_has_plain"], true);
        for table in ["round_trip", "stream"] {
            assert_eq!(report[table][0]["copies_per_message"], 0.0, "{report:#}");
            // The empty message that ends a round can add a little.
            let copies = number(&report["plain"][table][0]["copies_per_message"]);
            assert!(copies >= 2.0, "{report:#}");
        }
    }
}

#[test]
fn a_peer_without_the_plain_path_is_asked_for_the_send_path() {
    let (_listener, server) = Running::listen("bench", "shm://", Stdio::null());
    let line = || format!("bench -s 100 -d 5ms {}", start_relay(server.clone(), None));
    let report = json(&succeed(&format!("{} --json", line())));
    assert_eq!(report["peer_has_plain"], false);
    assert_eq!(report["plain"]["stream"][0]["copies_per_message"], 1.0, "{report:#}");
    assert!(text(&succeed(&line()).stdout).contains("older release"));
}

#[test]
fn a_stall_in_a_paced_run_counts_against_every_message_that_it_held_up() {
    let mut command = command("bench -s 64 -d 1s --rate 1000 --json");
    let mut bench = Running::start(command.stdout(Stdio::piped()));
    let peer = child_peer(&bench);
    // The peer is stopped for 300 ms at a time, so one trip in many hundreds meets a stall itself.
    let report = thread::scope(|scope| {
        let out = bench.child.stdout.take().unwrap();
        let report = scope.spawn(|| serde_json::from_reader::<_, serde_json::Value>(out).unwrap());
        let pid = Pid::from_raw(peer as i32).unwrap();
        while !report.is_finished() && kill_process(pid, Signal::STOP).is_ok() {
            thread::sleep(Duration::from_millis(300));
            let _ = kill_process(pid, Signal::CONT);
            thread::sleep(Duration::from_millis(100));
        }
        report.join().unwrap()
    });
    let row = &report["round_trip"][0];
    assert_eq!(number(&row["count"]) + number(&row["unsent"]), 1000.0);
    assert!(number(&row["ns"]["p90"]) > 100e6, "{report:#}");
}

#[test]
fn the_child_peer_dies_with_its_parent_and_prints_nothing() {
    for end in [Signal::KILL, Signal::INT] {
        let bench = Running::start(&mut interruptible(&["bench", "-d", "1h", "--wait", "sleep"]));
        let peer = child_peer(&bench);
        signal(bench.child.id(), end);
        wait_for("the peer to die", || {
            stat(peer).is_none_or(|stat| stat.state == "Z").then_some(())
        });
        assert_eq!(bench.end(), (None, "".into()));
    }
}

#[test]
fn a_killed_peer_ends_the_run_with_status_5() {
    let bench = Running::start(&mut command("bench -d 1h --wait sleep"));
    signal(child_peer(&bench), Signal::KILL);
    assert_eq!(bench.end().0, Some(5));
}

/// The way that a message travels.
#[derive(Clone, Copy, PartialEq)]
enum Direction {
    ToServer,
    ToClient,
}

/// Starts a relay between one client and `server`, and returns its address. Like release 0.1.0, it has no
/// named features. It flips a bit in the second 64-byte message that travels in the direction `damaged`.
fn start_relay(server: String, damaged: Option<Direction>) -> String {
    fn relay(mut rx: Receiver, mut tx: Sender, is_damaging: bool) -> ringway::Result<()> {
        let mut seen = 0;
        while let Some(mut message) = rx.recv()?.map(|message| message.to_vec()) {
            seen += usize::from(message.len() == 64);
            if is_damaging && message.len() == 64 && seen == 2 {
                message[37] ^= 4;
            }
            tx.send(&message)?;
        }
        Ok(())
    }
    let listener = Listener::bind("shm://").unwrap();
    let address = listener.local_addr().to_string();
    thread::spawn(move || {
        let request = listener.request()?;
        let config = Config::default().user_data(request.user_data());
        let server = Connection::connect_with(server, &config)?;
        let (client_tx, client_rx) = request.accept_with(&server.info().peer_data)?.into_split();
        let (server_tx, server_rx) = server.into_split();
        thread::spawn(move || relay(client_rx, server_tx, damaged == Some(Direction::ToServer)));
        relay(server_rx, client_tx, damaged == Some(Direction::ToClient))
    });
    address
}

#[test]
fn one_flipped_bit_in_either_direction_ends_with_status_5() {
    let (_listener, server) = Running::listen("bench", "shm://", Stdio::null());
    for (line, damaged) in [
        ("bench -s 64 -d 10ms --only stream", Direction::ToServer),
        ("bench -s 64 -d 10ms --only round-trip", Direction::ToServer),
        ("bench -s 64 -d 10ms --only round-trip", Direction::ToClient),
        ("bench -s 64 -d 10ms --rate 1000", Direction::ToClient),
        ("bench -s 64 -d 10ms --only stream --path plain", Direction::ToServer),
        ("bench -s 64 -d 10ms --only round-trip --path plain", Direction::ToClient),
        ("ping --echo -i 1ms", Direction::ToServer),
        ("ping --echo -i 1ms", Direction::ToClient),
    ] {
        let relay = start_relay(server.clone(), Some(damaged));
        fail(&format!("{line} {relay}"), 5, "data mismatch");
    }
}

#[test]
fn a_listener_outlives_foreign_clients_and_those_that_stall_or_die() {
    let (mut listener, address) = Running::listen("bench", "tcp://127.0.0.1:0", Stdio::null());
    assert_eq!(Connection::connect(&address).unwrap_err().kind(), ErrorKind::Rejected);
    assert!(listener.line().contains("turned away"));
    fail(&format!("pipe {address}"), 4, "ringway bench --listen");
    listener.line();

    let mut idle = Running::start(command(&format!("ping {address} -i 1h")).stdout(Stdio::piped()));
    let mut lines = BufReader::new(idle.child.stdout.take().unwrap()).lines();
    assert!(lines.nth(1).unwrap().unwrap().starts_with("reply 1"));
    succeed(&format!("ping {address} -c 1"));
    assert!(listener.line().contains("done"));
    drop(idle);
    assert!(!listener.line().contains("done"));
    let ping = text(&succeed(&format!("ping {address} -c 2 -i 1ms --json")).stdout);
    let last: serde_json::Value = ping.lines().last().unwrap().parse().unwrap();
    assert_eq!(last["replies"], 2);
}

#[test]
fn the_wrong_kind_of_listener_gives_status_4_and_its_text_is_escaped() {
    let listener = Listener::bind("shm://").unwrap();
    let address = listener.local_addr();
    let server = thread::spawn(move || {
        listener.request().unwrap().reject(b"go\x1b[2Jaway").unwrap();
        let _without_service_name = listener.accept().unwrap();
        let _silent = listener.request().unwrap().accept_with(b"bench 1");
        listener.request().unwrap().reject(b"").unwrap();
    });
    let output = command(&format!("bench {address}")).output().unwrap();
    assert_eq!(output.status.code(), Some(4));
    assert!(text(&output.stderr).contains("away") && !output.stderr.contains(&0x1b), "{output:?}");
    fail(&format!("bench {address}"), 4, "is not `ringway bench --listen`");
    fail(&format!("ping {address} --echo --timeout 1s"), 4, "no reply");
    fail(&format!("ping {address} -s 8"), 4, "rejected");
    server.join().unwrap();
    fail(&format!("bench {address}"), 4, address.as_str());
}

#[test]
fn bad_options_are_refused_before_anything_runs() {
    for (line, words) in [
        ("bench -s 64,0", "1 to 1G"),
        ("bench -s 64, 1K", "in quotes"),
        ("bench -d soon", "1ms to 24h"),
        ("bench -c 0", "--connections"),
        ("bench --rate 0", "--rate"),
        ("bench --ring-size 5K", "power of two"),
        ("bench --mode send-receive", "needs an rdma://"),
        ("bench --cores 99999", "core 99999"),
        ("bench shm://x --cores 0,0", "one core"),
        ("bench --listen shm:// --json", "cannot be used with"),
        ("bench localhost:1", "must start with"),
        ("ping", "ADDRESS"),
        ("pipe", "ADDRESS"),
    ] {
        fail(line, 2, words);
    }
    fail("bench -d 1h --plot /dev/null/plot.svg", 1, "cannot write /dev/null/plot.svg");
    let taken = Listener::bind("shm://").unwrap();
    fail(&format!("bench --local {}", taken.local_addr()), 3, taken.local_addr().as_str());
}

#[test]
fn a_closed_standard_output_ends_bench_and_ping_quietly() {
    let (_listener, address) = Running::listen("bench", "shm://", Stdio::null());
    for line in ["bench -s 8 -d 1ms", "ping -c 0"] {
        let (_, writer) = std::io::pipe().unwrap();
        let running = Running::start(command(&format!("{line} {address}")).stdout(writer));
        assert_eq!(running.end(), (Some(0), "".into()));
    }
}
