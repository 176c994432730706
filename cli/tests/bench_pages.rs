//! `ringway bench --only pages`, as real processes.

mod common;

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Output, Stdio};
use std::thread;

use common::running::*;
use common::*;
use ringway::rma::Endpoint;
use ringway::{Config, Connection, Listener};
use serde_json::Value;

/// Checks that the rows of `table` have these page sizes and pages per request, and consistent figures.
#[track_caller]
fn assert_rows(table: &Value, expected: &[(u64, u64)]) {
    let rows = table.as_array().unwrap();
    assert_eq!(rows.len(), expected.len(), "{table:#}");
    for (row, &(size, pages)) in rows.iter().zip(expected) {
        assert!(row["size"] == size && row["pages"] == pages, "{row:#}");
        let bytes = number(&row["count"]) * (pages * size) as f64;
        let ratio = number(&row["bytes_per_second"]) * number(&row["seconds"]) / bytes;
        assert!((ratio - 1.0).abs() < 1e-6 && number(&row["ns"]["p50"]) > 0.0, "{row:#}");
    }
}

/// Measures against a listener at `address`, checks the reads, and returns the report.
fn measure_with_listener(address: &str, options: &str) -> Value {
    let (mut listener, address) = Running::listen("bench", address, Stdio::null());
    let line = format!("bench {address} --only pages -s 61,8K --arena-size 1M -d 10ms --json");
    let report = json(&succeed(&format!("{line} {options}")));
    assert_rows(&report["read"], &[(61, 1000), (8192, 128)]);
    let line = listener.line();
    assert!(line.contains("written pages checked"), "{line}");
    report
}

#[test]
fn by_default_it_reads_and_writes_1000_pages_of_two_sizes() {
    let report = json(&succeed("bench --only pages -d 1ms --json"));
    assert_eq!(report["memory"]["arena_bytes"], 256 << 20);
    for table in ["read", "write"] {
        assert_rows(&report[table], &[(4096, 1000), (32_768, 1000)]);
    }
}

#[test]
fn the_table_shows_the_arena_and_each_figure() {
    let line = "bench --only pages --local tcp://127.0.0.1:0 --arena-size 2M -d 1ms";
    let printed = text(&succeed(line).stdout);
    for words in ["tcp://", "arena of 2 MiB", "read    4 KiB", "write   32 KiB", "B/s", " pages/s"]
    {
        assert!(printed.contains(words), "no {words:?} in {printed}");
    }
}

#[test]
fn a_listener_serves_pages_on_shm_and_tcp() {
    for address in ["shm://", "tcp://127.0.0.1:0"] {
        for options in ["", "--wait sleep"] {
            let report = measure_with_listener(address, options);
            assert_rows(&report["write"], &[(61, 1000), (8192, 128)]);
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn on_rdma_pages_are_written_except_in_send_receive_mode() {
    let address = rdma_address();
    let report = measure_with_listener(&address, "");
    assert_rows(&report["write"], &[(61, 1000), (8192, 128)]);
    assert!(measure_with_listener(&address, "--mode send-receive")["write"].is_null());
    let line = format!("bench --only pages --local {address} --arena-size 64K -d 1ms");
    let printed = text(&succeed(&format!("{line} --mode send-receive")).stdout);
    assert!(printed.contains("write   refused"), "{printed}");
}

/// The command under `ulimit -l 8192`, without root's exemption from that.
fn with_usual_memlock(line: &str) -> Command {
    let is_root = rustix::process::geteuid().is_root();
    let launcher = if is_root { "setpriv --bounding-set=-ipc_lock" } else { "" };
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("ulimit -l 8192; exec {launcher} \"$0\" {line}"), BINARY]);
    command.env_remove("RUST_LOG");
    command
}

#[track_caller]
fn assert_no_arena(output: &Output, end: &str) {
    let error = text(&output.stderr);
    assert_eq!(output.status.code(), Some(3), "{output:?}");
    assert!(error.contains(&format!("{end} cannot set up an arena")), "{error}");
    assert!(error.contains("--arena-size"), "{error}");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn on_rdma_the_default_arena_fits_the_locked_memory_of_either_end() {
    let listen = format!("bench --listen {}", rdma_address());
    let mut limited = Running::start(&mut with_usual_memlock(&listen));
    let limited_address = limited.line().replace("listening at ", "");
    let (_listener, address) = Running::listen("bench", &rdma_address(), Stdio::null());
    let client: fn(&str) -> Command = command;
    for (client, address, end) in
        [(client, limited_address.trim(), "the peer"), (with_usual_memlock, &address, "this end")]
    {
        let line = format!("bench {address} --only pages -s 32K -d 1ms --json");
        let report = json(&client(&line).output().unwrap());
        assert_eq!(report["memory"]["arena_bytes"], 4 << 20);
        assert_eq!(report["memory"]["reduced"], true);
        // Without root, the other end may have the same limit, and the listener then fails first.
        let end = if rustix::process::geteuid().is_root() { end } else { "" };
        assert_no_arena(&client(&format!("{line} --arena-size 16M")).output().unwrap(), end);
    }
}

/// Copies `from` to `to`, and flips a bit in the byte at `damaged_offset`.
fn relay(mut from: TcpStream, mut to: TcpStream, damaged_offset: Option<u64>) -> io::Result<()> {
    if let Some(offset) = damaged_offset {
        io::copy(&mut (&from).take(offset), &mut to)?;
        let mut byte = [0];
        from.read_exact(&mut byte)?;
        to.write_all(&[byte[0] ^ 4])?;
    }
    io::copy(&mut from, &mut to)?;
    to.shutdown(Shutdown::Write)
}

#[test]
fn one_flipped_bit_in_a_read_or_a_write_ends_with_status_5() {
    // This is inside the first page that travels in either direction.
    let offset = Some(500_000);
    let (_listener, address) = Running::listen("bench", "tcp://127.0.0.1:0", Stdio::null());
    for (operation, to_client, to_server) in [("read", offset, None), ("write", None, offset)] {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay_address = socket.local_addr().unwrap();
        let server = TcpStream::connect(address.strip_prefix("tcp://").unwrap()).unwrap();
        thread::spawn(move || {
            let (client, _) = socket.accept()?;
            let (client_clone, server_clone) = (client.try_clone()?, server.try_clone()?);
            thread::spawn(move || relay(client_clone, server_clone, to_server));
            relay(server, client, to_client)
        });
        let line = format!("bench tcp://{relay_address} --only pages -s 1M --arena-size 1M -d 1ms");
        fail(&line, 5, &format!("1 of the 1 pages of a {operation} are wrong"));
    }
}

#[test]
fn a_listener_without_the_feature_gives_status_4() {
    let listener = Listener::bind("shm://").unwrap();
    let line = format!("bench {} --only pages", listener.local_addr());
    let server = thread::spawn(move || listener.request()?.accept_with(b"bench 1")?.recv());
    fail(&line, 4, "older release");
    assert!(server.join().unwrap().unwrap().is_none());
}

#[test]
fn a_listener_refuses_an_arena_over_its_limit_and_goes_on() {
    let (mut listener, address) = Running::listen("bench", "shm://", Stdio::null());
    // Client 7, with one connection and the default settings.
    let hello = b"bench 1\x07\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0";
    let config = Config::default().user_data(hello).offer_feature("ringway-bench/pages", "");
    let endpoint = Endpoint::new(Connection::connect_with(&address, &config).unwrap()).unwrap();
    endpoint.notify(&((1u64 << 30) + 1).to_le_bytes()).unwrap();
    let reason = text(&endpoint.recv_notice().unwrap().unwrap());
    assert!(reason.contains("limited to 1 GiB each"), "{reason}");
    assert!(listener.line().contains(&reason));
    succeed(&format!("bench {address} --only pages --arena-size 1M -d 1ms"));
}

#[test]
fn an_arena_that_cannot_be_allocated_gives_status_3() {
    let script = "ulimit -f 8192; exec \"$0\" bench --only pages -d 1ms";
    let output = Command::new("sh").args(["-ec", script, BINARY]).output().unwrap();
    assert_no_arena(&output, "this end");
}

#[test]
fn options_that_make_no_sense_with_pages_are_refused() {
    for option in ["--path send", "--ring-size 8K", "--connections 2", "--rate 5", "--plot /"] {
        let name = option.split(' ').next().unwrap();
        fail(&format!("bench --only pages --arena-size 1M -d 1ms {option}"), 2, name);
    }
    for (line, words) in [
        ("bench --arena-size 1M -d 1ms", "needs --only pages"),
        ("bench --listen shm:// --arena-size 1M", "cannot be used with"),
        ("bench --only pages --arena-size 2G", "1 to 1G"),
        ("bench --only pages --arena-size 16K", "a page of 32 KiB is larger than the arena"),
        ("bench --only pages --mode send-receive", "needs an rdma://"),
    ] {
        fail(line, 2, words);
    }
}
