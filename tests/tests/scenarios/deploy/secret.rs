//! Who gets in with `Config::secret`. Peers that cheat are in `rogue/secret.rs`.

use ringway::{Config, Connection, ErrorKind, Listener, RdmaMode};
use ringway_tests::{Target, assert_fails, eventually, scenario};

use super::support::{Log, SECRET, assert_carries_messages, connect_and_answer};

#[scenario]
fn ends_with_one_secret_connect_and_keep_user_data_features_and_rejections(t: &Target) {
    let config = t.config().secret(SECRET).offer_feature("v", "1").user_data("who");
    let listener = t.listen_with(&config);
    let (client, server) = connect_and_answer(t, &listener, &config, |request| {
        assert_eq!(request.user_data(), b"who");
        request.config(&t.config().ring_size(8192)).accept_with(b"welcome").unwrap()
    });
    let client = client.unwrap();
    assert_eq!((&client.info().peer_data[..], client.info().ring_size), (&b"welcome"[..], 8192));
    assert_eq!([&client, &server].map(|end| end.info().peer_feature("v")), [Some(&b"1"[..]); 2]);
    assert_carries_messages((client, server));

    let (rejected, ()) =
        connect_and_answer(t, &listener, &config, |request| request.reject(b"no").unwrap());
    assert_eq!(assert_fails(rejected, ErrorKind::Rejected, &[]).rejection(), Some(&b"no"[..]));
}

#[scenario]
fn any_other_peer_is_denied_and_never_shown(t: &Target) {
    let with_secret = t.config().secret(SECRET);
    let with_other = t.config().secret(b"Any bytes, at least 16 of them");
    for (client, server, words) in [
        (&t.config(), &with_secret, "the client has none"),
        (&t.config().offer_feature("v", ""), &with_secret, "the client has none"),
        (&with_secret, &t.config(), "the listener has none"),
        (&with_other, &with_secret, "different secrets"),
    ] {
        let listener = t.listen_with(server);
        let connected = Connection::connect_with(listener.local_addr(), client);
        assert_fails(connected, ErrorKind::PermissionDenied, &[words]);
        assert_fails(
            ringway::ping_with(listener.local_addr(), client),
            ErrorKind::PermissionDenied,
            &[words],
        );
        assert!(listener.try_request().unwrap().is_none());
    }
}

#[scenario(fewer_cards, one_device_mode)]
fn a_short_secret_or_one_for_a_single_request_is_an_error(t: &Target) {
    let short = t.config().secret([1; 15]);
    assert_fails(Listener::bind_with(&t.address, &short), ErrorKind::InvalidInput, &["16 bytes"]);
    let listener = t.listen();
    assert_fails(
        Connection::connect_with(listener.local_addr(), &short),
        ErrorKind::InvalidInput,
        &["16 bytes"],
    );
    let (client, server) = connect_and_answer(t, &listener, &t.config(), |request| {
        request.config(&t.config().secret(SECRET)).accept()
    });
    assert_fails(server, ErrorKind::InvalidInput, &["give it to the listener"]);
    assert_fails(client, ErrorKind::Refused, &[]);
}

#[scenario(on(write_ring), because = "only RDMA has modes, and the client starts in this one")]
fn a_client_that_must_ask_again_in_the_other_mode_keeps_its_proof(t: &Target) {
    let config = t.config().secret(SECRET).user_data("who");
    let send_receive = config.clone().rdma_mode(RdmaMode::SendReceive);
    let (client, server) = t.pair_of(&config, &send_receive);
    assert_eq!(server.info().peer_data, b"who");
    assert_eq!(client.info().rdma.as_ref().unwrap().mode, RdmaMode::SendReceive);

    let listener = t.listen_with(&config);
    let (client, server) = connect_and_answer(t, &listener, &config, |request| {
        assert_fails(request.config(&send_receive).accept(), ErrorKind::PeerLost, &["ask again"]);
        listener.accept().unwrap()
    });
    assert_carries_messages((client.unwrap(), server));
}

#[scenario(fewer_cards, one_device_mode)]
fn the_secret_is_in_no_log_and_no_debug_output(t: &Target) {
    t.alone(|t| {
        let log = Log::start();
        let config: Config = t.config().secret(SECRET);
        let (client, server) = t.pair_with(&config);
        let listener = t.listen();
        let error = Connection::connect_with(listener.local_addr(), &config).unwrap_err();
        tracing::info!(?config, ?client, info = ?server.info(), ?error);
        eventually("the refusal is logged", || log.text().contains("refused a client"));
        let text = log.text();
        assert!(text.contains("secret: Some(<secret>)"), "{text}");
        assert!(!text.contains("any bytes") && !text.contains("97, 110, 121"), "{text}");
    });
}
