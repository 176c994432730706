//! Exports a process's snapshot to Prometheus: serves `/metrics` on loopback, and scrapes itself once.
//!
//! `cargo run --example prometheus [ADDRESS]`. In a service, bind a fixed port, and call `answer` for each
//! client on a thread of its own. `monitor::snapshot` needs no opting in.
//!
//! Each connection is a series here. With thousands of short ones, add them up by back end instead.

use std::fmt::{Display, Write as _};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use ringway::monitor::{self, ConnectionSnapshot, Snapshot};
use ringway::{Connection, Listener, Result, Stats};

/// The most bytes of a request that are read.
const MAX_REQUEST: u64 = 8 << 10;
/// How long one read or write may wait for the scraper.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A name, a help text, and where the value is. A name that ends in `_total` is a counter's.
type Metric = (&'static str, &'static str, fn(&Stats) -> u64);

const CONNECTION_METRICS: [Metric; 8] = [
    ("sent_messages_total", "Messages sent.", |stats| stats.messages_sent),
    ("sent_bytes_total", "Payload bytes sent.", |stats| stats.bytes_sent),
    ("received_messages_total", "Messages received.", |stats| stats.messages_received),
    ("received_bytes_total", "Payload bytes received.", |stats| stats.bytes_received),
    ("stalls_total", "Sends that found no room at first.", |stats| stats.stalls),
    ("sleeps_total", "Times that a blocking call slept.", |stats| stats.sleeps),
    ("backlog_bytes", "Bytes sent that the peer has not released.", |stats| stats.backlog_bytes),
    ("ring_bytes", "Memory of the rings.", |stats| stats.ring_bytes),
];

fn label(name: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

fn connection_labels(conn: &ConnectionSnapshot) -> String {
    [label("id", conn.id), label("backend", &conn.backend), label("peer", &conn.peer_addr)]
        .join(",")
}

/// Writes one metric, with a sample for each pair of labels and value.
fn write_metric<V: Display>(
    text: &mut String,
    name: &str,
    help: &str,
    samples: impl Iterator<Item = (String, V)>,
) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    // Writing to a string cannot fail.
    let _ = writeln!(text, "# HELP ringway_{name} {help}\n# TYPE ringway_{name} {kind}");
    for (labels, value) in samples {
        let _ = writeln!(text, "ringway_{name}{{{labels}}} {value}");
    }
}

/// The snapshot in Prometheus's text format.
fn render(snapshot: &Snapshot) -> String {
    let mut text = String::new();
    for (name, help, value) in CONNECTION_METRICS {
        let connections = snapshot.connections.iter();
        let samples = connections.map(|conn| (connection_labels(conn), value(&conn.stats)));
        write_metric(&mut text, &format!("connection_{name}"), help, samples);
    }

    let listeners = snapshot.listeners.iter().map(|at| (label("address", &at.address), at.health));
    let waiting = listeners.clone().map(|(labels, health)| (labels, health.waiting_requests));
    write_metric(&mut text, "listener_waiting_requests", "Requests not yet answered.", waiting);
    let waits = listeners.map(|(labels, health)| (labels, health.longest_wait.as_secs_f64()));
    write_metric(&mut text, "listener_longest_wait_seconds", "The oldest one's wait.", waits);

    let pools = snapshot.pools.iter().map(|pool| (label("id", pool.id), pool.stats));
    let reserved = pools.clone().map(|(labels, stats)| (labels, stats.reserved_bytes));
    write_metric(&mut text, "pool_reserved_bytes", "Memory taken from the system.", reserved);
    let used = pools.map(|(labels, stats)| (labels, stats.used_bytes));
    write_metric(&mut text, "pool_used_bytes", "Memory in buffers, held or in flight.", used);
    text
}

/// Answers one HTTP request.
fn answer(mut client: &TcpStream) -> io::Result<()> {
    client.set_read_timeout(Some(TIMEOUT))?;
    client.set_write_timeout(Some(TIMEOUT))?;
    let mut lines = BufReader::new(client.take(MAX_REQUEST)).lines();
    let request = lines.next().transpose()?.unwrap_or_default();
    // Closing with the headers unread would reset the connection.
    while lines.next().transpose()?.is_some_and(|header| !header.is_empty()) {}

    let (status, body) = if request.starts_with("GET /metrics ") {
        ("200 OK", render(&monitor::snapshot()))
    } else {
        ("404 Not Found", "Try /metrics.\n".into())
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    client.write_all(response.as_bytes())
}

fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("shm://".into());
    let _listener = Listener::bind(&address)?;
    let (mut client, mut server) = Connection::pair(&address)?;
    for _ in 0..100 {
        client.send(b"hello")?;
        server.recv_ref()?;
    }

    let http = TcpListener::bind("127.0.0.1:0")?;
    let mut scraper = TcpStream::connect(http.local_addr()?)?;
    let exporter = std::thread::spawn(move || answer(&http.accept()?.0));
    scraper.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
    let response = io::read_to_string(scraper)?;
    exporter.join().expect("the exporter does not panic")?;

    let (_, metrics) = response.split_once("\r\n\r\n").expect("the response has a body");
    let mut sent = metrics.lines().filter(|line| line.starts_with("ringway_connection_sent_bytes"));
    assert!(sent.any(|line| line.ends_with("} 500")), "{metrics}");
    Ok(io::stdout().write_all(metrics.as_bytes())?)
}

#[test]
fn a_label_is_escaped() {
    assert_eq!(label("peer", "shm:///a\"b\\c\n"), r#"peer="shm:///a\"b\\c\n""#);
}
