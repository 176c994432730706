//! Certificates: who is admitted, what each end learns of the other, and the settings.

use std::io::Write;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Mutex;

use ringway::tls::rustls::SupportedProtocolVersion;
use ringway::tls::rustls::version::{TLS12, TLS13};
use ringway::{Config, Connection, ErrorKind, Listener};
use ringway_tests::certificates::Certificates;
use ringway_tests::{Target, assert_fails, eventually, scenario};

use super::support::*;

static VERSIONS: [&[&SupportedProtocolVersion]; 2] = [&[&TLS13], &[&TLS12]];

/// The target's certificates, with each version of TLS alone.
fn with_each_version(t: &Target) -> [Certificates; 2] {
    VERSIONS.map(|versions| Certificates { versions, ..t.certificates().clone() })
}

#[scenario(on(tls), because = "only TLS has certificates")]
fn each_end_learns_the_others_certificate_also_when_it_resumes(t: &Target) {
    for certificates in with_each_version(t) {
        let config = certificates.apply(Config::default());
        for _ in 0..3 {
            let (mut client, mut server) = t.pair_with(&config);
            assert_eq!(
                client.info().peer_certificates,
                [certificates.server.certificate().to_vec()]
            );
            assert_eq!(
                server.info().peer_certificates,
                [certificates.client.certificate().to_vec()]
            );
            assert_works(&mut client, &mut server);
        }
    }
}

#[scenario(on(tls), because = "only TLS has certificates")]
fn a_listener_that_asks_for_no_certificate_admits_a_client_without_one(t: &Target) {
    let client = Config::default().tls_client(t.certificates().anonymous_client_config());
    let server = Config::default().tls_server(t.certificates().open_server_config());
    let (mut client, mut server) = t.pair_of(&client, &server);
    assert_eq!(client.info().peer_certificates.len(), 1);
    assert!(server.info().peer_certificates.is_empty());
    assert_works(&mut client, &mut server);
}

static LOG: Mutex<String> = Mutex::new(String::new());

struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[scenario(on(tls), because = "only TLS has certificates")]
fn a_bad_or_missing_certificate_is_denied_and_both_ends_say_why(t: &Target) {
    t.alone(|t| {
        tracing_subscriber::fmt().with_writer(|| LogWriter).init();
        let other = Certificates::generate();
        let listener = t.listen();
        let address = listener.local_addr();
        for ours in with_each_version(t) {
            let client = |config| Config::default().tls_client(config);
            let distrustful =
                Certificates { authority_pem: other.authority_pem.clone(), ..ours.clone() };
            let stranger = Certificates { client: other.client.clone(), ..ours.clone() };
            let misnamed = client(ours.client_config()).tls_server_name("other.test");
            for (config, at_client, at_listener) in [
                (client(distrustful.client_config()), "UnknownIssuer", "UnknownCA"),
                (misnamed, "not valid for name \"other.test\"", "BadCertificate"),
                (client(stranger.client_config()), "UnknownCA", "UnknownIssuer"),
                (client(ours.anonymous_client_config()), "CertificateRequired", "no certificates"),
            ] {
                LOG.lock().unwrap().clear();
                let outcome = connect_in_vain(&listener, address.as_str(), &config);
                assert_fails(outcome, ErrorKind::PermissionDenied, &[address.as_str(), at_client]);
                eventually(at_listener, || LOG.lock().unwrap().contains(at_listener));
            }
        }
        assert_serves(t, &listener);
    });
}

#[scenario(on(tls), because = "only TLS has certificates")]
fn the_certificate_must_name_the_host_unless_another_name_is_set(t: &Target) {
    let config = Certificates::for_names(&["localhost"]).apply(Config::default());
    let listener = t.listen_with(&config);
    let by_ip = listener.local_addr().to_string();
    let outcome = connect_in_vain(&listener, &by_ip, &config);
    assert_fails(outcome, ErrorKind::PermissionDenied, &["not valid for name \"127.0.0.1\""]);
    let by_name = by_ip.replace("127.0.0.1", "localhost");
    for (address, config) in
        [(by_name, config.clone()), (by_ip, config.tls_server_name("localhost"))]
    {
        let (mut client, mut server) = connect(&listener, &address, &config);
        assert_works(&mut client, &mut server);
    }
}

#[scenario(on(tls), because = "only TLS has versions")]
fn ends_with_no_version_in_common_are_incompatible(t: &Target) {
    let [new, old] = with_each_version(t).map(|ours| ours.apply(Config::default()));
    for (server, client) in [(&new, &old), (&old, &new)] {
        let listener = t.listen_with(server);
        let outcome = connect_in_vain(&listener, listener.local_addr().as_str(), client);
        assert_fails(outcome, ErrorKind::Incompatible, &["TLS configurations"]);
    }
}

#[scenario(on(tls), because = "only TLS needs settings")]
fn a_missing_or_unusable_setting_is_named(t: &Target) {
    let only_client = Config::default().tls_client(t.certificates().client_config());
    let only_server = Config::default().tls_server(t.certificates().server_config());
    let bound = Listener::bind_with(&t.address, &only_client);
    assert_fails(bound, ErrorKind::InvalidInput, &["Config::tls_server"]);

    let listener = t.listen_with(&only_server);
    for (config, setting) in [
        (only_server, "Config::tls_client"),
        (only_client.tls_server_name("not a name"), "Config::tls_server_name"),
    ] {
        let outcome = Connection::connect_with(listener.local_addr(), &config);
        assert_fails(outcome, ErrorKind::InvalidInput, &[setting]);
    }
}

#[scenario(on(tls), because = "only TLS has keys")]
fn a_config_with_tls_keeps_its_auto_traits_and_prints_none_of_rustls(t: &Target) {
    fn print(
        config: impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + std::fmt::Debug,
    ) -> String {
        format!("{config:?}")
    }
    let text = print(t.config());
    assert!(text.contains("has_server: true") && !text.contains("ServerConfig"), "{text}");
}
