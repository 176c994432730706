//! `ringway pub` and `ringway sub`, as real processes.

mod common;

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use common::running::*;
use common::*;

/// Starts `ringway pub` with these arguments, and returns the address that it has bound.
fn publish(arguments: &str) -> (Running, String) {
    let mut publisher = Running::start(command(&format!("pub {arguments}")).stdin(Stdio::piped()));
    let address = publisher.line().strip_prefix("listening at ").unwrap().trim().to_owned();
    (publisher, address)
}

fn subscribe(arguments: &str) -> Running {
    let mut subscriber =
        Running::start(command(&format!("sub {arguments}")).stdout(Stdio::piped()));
    assert!(subscriber.line().starts_with("subscribed at "));
    subscriber
}

fn type_and_end(publisher: &mut Running, input: &[u8]) {
    publisher.child.stdin.take().unwrap().write_all(input).unwrap();
}

/// Waits for a subscriber to succeed, and returns its output.
fn output_of(mut subscriber: Running) -> String {
    let mut output = String::new();
    subscriber.child.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    assert_eq!(subscriber.end(), (Some(0), String::new()));
    output
}

fn carry_lines(address: &str) {
    let (mut publisher, address) = publish(&format!("{address} --wait-for 2"));
    type_and_end(
        &mut publisher,
        b"\xef\xbb\xbfa/1 two  words\r\n\n  b\tK\xc3\xb6ln\na/2\na/3 \x1b[2J\xff",
    );
    let [all, some] =
        ["--lossless", "a/"].map(|arguments| subscribe(&format!("{address} {arguments}")));
    assert_eq!(output_of(all), "a/1 two  words\nb Köln\na/2 \na/3 \\u{1b}[2J\\xff\n");
    assert_eq!(output_of(some), "a/1 two  words\na/2 \na/3 \\u{1b}[2J\\xff\n");
    assert_eq!(publisher.end(), (Some(0), String::new()));
}

#[test]
fn lines_arrive_under_their_topics_as_text() {
    ["shm://", "tcp://127.0.0.1:0", "auto://127.0.0.1:0"].into_iter().for_each(carry_lines);
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn on_rdma_lines_arrive() {
    carry_lines(&rdma_address());
}

#[test]
fn a_line_is_printed_at_once_and_a_late_subscriber_gets_the_history() {
    let (mut publisher, address) = publish("shm:// news --history 2");
    let mut first = subscribe(&address);
    publisher.child.stdin.as_mut().unwrap().write_all(b"one\ntwo\nthree\n").unwrap();
    let lines = BufReader::new(first.child.stdout.take().unwrap()).lines();
    assert_eq!(lines.map(Result::unwrap).nth(2).unwrap(), "news three");
    assert_eq!(output_of(subscribe(&format!("{address} --count 2"))), "news two\nnews three\n");
    let latest = command(&format!("sub {address} --latest -c 1")).output().unwrap();
    assert!(text(&latest.stdout) == "news three\n" && text(&latest.stderr).ends_with("missed 1\n"));

    publisher.child.kill().unwrap();
    assert_eq!(first.end().0, Some(5));
}

#[test]
fn a_line_with_a_bad_topic_is_named_and_the_rest_are_published() {
    let (mut publisher, address) = publish("shm://");
    let subscriber = subscribe(&address);
    type_and_end(&mut publisher, b"a 1\n\x07 2\n\xff 3\nb 4\n");
    assert_eq!(output_of(subscriber), "a 1\nb 4\n");
    let (status, stderr) = publisher.end();
    assert!(
        status == Some(2) && stderr.contains("line 2: ") && stderr.contains("line 3: "),
        "{stderr}"
    );
}

#[test]
fn mistakes_get_a_clear_error() {
    fail("sub shm://nobody-publishes-here", 4, "nobody listens");
    fail("sub shm://x frames/*", 2, "wildcard");
    fail(&format!("pub shm:// {} --wait-for 1", "x".repeat(201)), 2, "at most 200");
    let (_pipe, address) = Running::listen("pipe", "shm://", Stdio::null());
    fail(&format!("sub {address}"), 4, "ringway pipe --listen");

    let (publisher, address) = publish("shm://");
    fail(&format!("pipe {address}"), 4, "this is a publisher");
    drop(publisher);
    let unheard = command("pub shm:// t").stdin(Stdio::null()).output().unwrap();
    assert!(unheard.status.success() && text(&unheard.stderr).contains("--wait-for"));
    let endless =
        command("pub shm:// t").stdin(std::fs::File::open("/dev/zero").unwrap()).output().unwrap();
    assert!(endless.status.code() == Some(2) && text(&endless.stderr).contains("16 MiB"));
}
