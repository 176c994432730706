//! `auto://`, secrets, TLS and health checks, as real processes.

mod common;

use std::fs;
use std::process::Stdio;

use common::running::*;
use common::*;
use ringway::{Config, Connecting, Listener};
use ringway_tests::certificates::Certificates;
use serde_json::Value;

const SECRET: &str = "a secret of more than 16 bytes";
const SHORT_RUN: &str = "-s 64 -d 5ms --only round-trip --json";

fn write(folder: &Folder, name: &str, content: &str) -> String {
    let path = folder.path().join(name);
    fs::write(&path, content).unwrap();
    path.display().to_string()
}

/// Starts `ringway LINE`, which listens, and returns the address that it has bound.
fn listen(line: &str) -> (Running, String) {
    let mut listener = Running::start(command(line).stdout(Stdio::null()));
    let address = listener.line().trim().strip_prefix("listening at ").unwrap().to_owned();
    (listener, address)
}

#[test]
fn bench_ping_pipe_and_doctor_take_auto_and_say_what_was_passed_over() {
    assert_eq!(bench_and_ping("auto://127.0.0.1:0", "")["link"]["backend"], "shm");
    pipe_a_file("auto://127.0.0.1:0", "", 1 << 20);
    succeed("doctor auto://127.0.0.1:7471");

    let (_listener, address) = listen("bench --listen tcp://127.0.0.1:0");
    let address = address.replace("tcp", "auto");
    let output = command(&format!("bench {address} {SHORT_RUN}")).output().unwrap();
    assert_eq!(json(&output)["link"]["passed_over"][1]["backend"], "rdma");
    assert!(text(&output.stderr).contains("not shm: "), "{output:?}");
    fail(&format!("bench {address} --min-backend rdma"), 3, "not rdma: ");
}

#[test]
fn the_secret_comes_from_a_file_or_the_environment() {
    let folder = Folder::new();
    let file = write(&folder, "secret", &format!("{SECRET}\n"));
    let listener =
        Listener::bind_with("auto://127.0.0.1:0", &Config::default().secret(SECRET)).unwrap();
    let ping = format!("ping {} -c 1", listener.local_addr());
    succeed(&format!("{ping} --secret-file {file}"));
    let status =
        |secret| command(&ping).env("RINGWAY_SECRET", secret).output().unwrap().status.code();
    assert_eq!([SECRET, "another secret of enough bytes", ""].map(status), [0, 3, 2].map(Some));
    fail(&ping, 3, "the client has none");
    fail(&format!("{ping} --secret-file {file}.missing"), 2, "cannot read the secret");
    fail(&format!("{ping} --secret-file /dev/zero"), 2, "over 65536 bytes");
    assert!(listener.try_request().unwrap().is_none());

    let logged = command(&format!("bench {SHORT_RUN} -vv --secret-file {file}")).output().unwrap();
    let log = text(&logged.stderr);
    assert!(logged.status.success() && log.contains("connected") && !log.contains(SECRET), "{log}");
    let (_listener, address) =
        listen(&format!("pipe --listen tcp://127.0.0.1:0 --secret-file {file}"));
    fail(&format!("pipe {address}"), 3, "permission denied");
    let mut sender = command(&format!("pipe {address} --secret-file {file}"));
    assert!(sender.stdin(fs::File::open("Cargo.toml").unwrap()).status().unwrap().success());
}

#[test]
#[cfg_attr(not(feature = "tls"), ignore = "needs the feature tls")]
fn tls_takes_pem_files_and_a_listener_with_an_authority_needs_client_certificates() {
    let folder = Folder::new();
    let certificates = Certificates::generate();
    let authority = format!("--tls-ca {}", write(&folder, "ca.pem", &certificates.authority_pem));
    let [server, client] = [("server", &certificates.server), ("client", &certificates.client)]
        .map(|(name, identity)| {
            let certificate = write(&folder, &format!("{name}.pem"), &identity.certificate_pem);
            format!(
                "--tls-cert {certificate} --tls-key {}",
                write(&folder, &format!("{name}.key"), &identity.key_pem)
            )
        });
    let (_listener, address) =
        listen(&format!("bench --listen tls://127.0.0.1:0 {server} {authority}"));
    let report = json(&succeed(&format!("bench {address} {SHORT_RUN} {client} {authority}")));
    assert_eq!(report["link"]["peer"], address);
    fail(&format!("ping {address} {authority}"), 3, "certificate");
    fail(&format!("ping {address} {client} {authority} --tls-name other.test"), 3, "other.test");
    fail(&format!("ping {address}"), 2, "--tls-ca");
    fail(&format!("ping {address} --tls-ca Cargo.toml"), 2, "none in PEM");
    fail("pipe --listen tls://127.0.0.1:0", 2, "--tls-cert");
    fail(&format!("pipe --listen tcp://127.0.0.1:0 {server}"), 2, "not encrypted");
    succeed(&format!("bench --local tls://127.0.0.1:0 {SHORT_RUN} {server} {authority}"));
}

#[test]
fn ping_leaves_an_application_alone_and_fails_once_that_is_stuck() {
    for address in ["shm://", "tcp://127.0.0.1:0"] {
        let listener = Listener::bind(address).unwrap();
        let ping = format!("ping {} -i 1ms", listener.local_addr());
        let output = text(&succeed(&ping).stdout);
        assert!(output.contains("reply 4: ") && output.contains("no request waits"), "{output}");
        assert!(listener.try_request().unwrap().is_none());

        let mut client = Connecting::start(listener.local_addr()).unwrap();
        let reply = wait_for("the request", || {
            assert!(client.try_wait().unwrap().is_none());
            let output = text(&succeed(&format!("{ping} -c 1 --json --max-wait 1h")).stdout);
            let reply: Value = output.lines().next().unwrap().parse().unwrap();
            (reply["waiting_requests"] == 1).then_some(reply)
        });
        assert!(number(&reply["longest_wait_ns"]) > 0.0);
        fail(&format!("{ping} -c 0 --max-wait 20ms"), 4, "is stuck: 1 request has waited");
    }
}
