//! `ringway pipe`, as real processes.

mod common;

use std::fs::File;
use std::process::Stdio;

use common::running::*;
use common::*;

const SOCKET_ADDRESSES: [&str; 2] = ["shm://", "tcp://127.0.0.1:0"];

fn send(address: &str, input: &str) -> (Option<i32>, String) {
    Running::start(ringway(&["pipe", address]).stdin(File::open(input).unwrap())).end()
}

#[test]
fn a_file_of_any_length_arrives_with_its_checksum() {
    for address in SOCKET_ADDRESSES {
        for len in [0, 1, (20 << 20) + 3] {
            pipe_a_file(address, "", len);
        }
    }
}

#[test]
fn a_crash_of_either_end_is_status_5_at_the_other() {
    for address in SOCKET_ADDRESSES {
        crash_each_end_of_a_pipe(address);
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn on_rdma_a_file_arrives_in_both_modes_and_a_crash_is_noticed() {
    for mode in ["--mode write-ring", "--mode send-receive"] {
        pipe_a_file(&rdma_address(), mode, (3 << 20) + 3);
    }
    crash_each_end_of_a_pipe(&rdma_address());
}

#[test]
fn a_listener_that_cannot_write_fails_the_sender_with_the_reason() {
    for address in SOCKET_ADDRESSES {
        // One input ends before the listener fails, and one never does.
        for input in ["Cargo.toml", "/dev/zero"] {
            let full = File::options().write(true).open("/dev/full").unwrap();
            let (listener, address) = Running::listen("pipe", address, full);
            let (status, stderr) = send(&address, input);
            assert!(status == Some(5) && stderr.contains("No space left"), "{status:?} {stderr}");
            assert_eq!(listener.end().0, Some(1));
        }
    }
}

#[test]
fn a_closed_output_ends_the_listener_quietly_and_fails_the_sender() {
    let (listener, address) =
        Running::listen("pipe", "shm://", std::io::pipe().map(|p| p.1).unwrap());
    assert_eq!(send(&address, "/dev/zero").0, Some(5));
    assert_eq!(listener.end(), (Some(0), "".into()));
}

#[test]
fn an_input_that_cannot_be_read_fails_both_ends() {
    for address in SOCKET_ADDRESSES {
        let (listener, address) = Running::listen("pipe", address, Stdio::null());
        let (status, stderr) = send(&address, "/");
        assert!(status == Some(1) && stderr.contains("standard input"), "{status:?} {stderr}");
        assert_eq!(listener.end().0, Some(5));
    }
}

#[test]
fn both_ends_warn_if_the_input_was_given_to_the_listener() {
    let mut listener = ringway(&["pipe", "--listen", "shm://"]);
    let mut listener = Running::start(listener.stdin(File::open("Cargo.toml").unwrap()));
    let address = listener.line().replace("listening at ", "");
    for (status, stderr) in [send(address.trim(), "/dev/null"), listener.end()] {
        assert!(status == Some(0) && stderr.contains("warning: nothing"), "{status:?} {stderr}");
    }
}

#[test]
fn a_sender_warns_at_once_if_it_reads_a_terminal_and_its_output_is_redirected() {
    let (_listener, address) = Running::listen("pipe", "shm://", Stdio::null());
    let terminal = File::open("/dev/ptmx").unwrap();
    let mut sender = ringway(&["pipe", &address]);
    let mut sender = Running::start(sender.stdin(terminal).stdout(Stdio::piped()));
    let stderr = sender.line();
    assert!(stderr.contains("warning: reading from the terminal"), "{stderr}");
}

#[test]
fn a_listener_rejects_other_clients_and_goes_on_waiting() {
    let (listener, address) = Running::listen("pipe", "shm://", Stdio::null());
    fail(&format!("ping {address} --echo"), 4, "ringway pipe --listen");
    assert_eq!(send(&address, "Cargo.toml").0, Some(0));
    assert_eq!(listener.end().0, Some(0));
}
