//! The stream of an established session: what others can see of it or do to it, and its records.

use std::sync::Arc;
use std::time::Duration;

use ringway::rma::{Access, Endpoint, Layout, Region};
use ringway::tls::rustls::crypto::{CipherSuiteCommon, CryptoProvider};
use ringway::tls::rustls::{SupportedCipherSuite, Tls13CipherSuite};
use ringway::{Config, ErrorKind, Interest, Poller, Receiver};
use ringway_tests::certificates::Certificates;
use ringway_tests::traffic::{Sizes, Traffic};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, pattern, scenario, seed};

use super::proxy::{Damage, Proxy};
use super::support::*;

const WHOLE_READS: usize = 64 << 10;

#[scenario(on(tcp, tls), because = "without TLS it shows that the proxy would see each text")]
fn nothing_travels_in_the_clear(t: &Target) {
    let (mut a, mut b, proxy) = Proxy::pair(t, WHOLE_READS);
    let large = b"a large message.".repeat(20_000);
    for message in [&b"a small message"[..], &large] {
        a.send(message).unwrap();
        assert_eq!(next_message(&mut b), message);
    }

    let (a, b) = (Endpoint::new(a).unwrap(), Endpoint::new(b).unwrap());
    let [owned, local] = [b"bytes of a read.", b"bytes of a write"].map(|text| {
        let region = Region::new(32).unwrap();
        region.lock(0..16).unwrap().copy_from_slice(text);
        region
    });
    let _grant = a.grant("the name of a grant", &owned, 0..32, Access::ReadWrite).unwrap();
    let remote = b.remote_timeout("the name of a grant", HANG_TIMEOUT).unwrap();
    let [first, second] = [0..16, 16..32].map(Layout::from);
    b.read(&remote, &first, &local, &second).unwrap().wait().unwrap();
    b.write(&remote, &second, &local, &first).unwrap().wait().unwrap();
    assert_eq!(&local.lock(16..32).unwrap()[..], b"bytes of a read.");
    b.notify(b"a short notice").unwrap();
    assert_eq!(a.recv_notice_timeout(HANG_TIMEOUT).unwrap().unwrap(), b"a short notice");

    for text in [
        "RWAY\x01\x00",
        "RWAY\x01\x01",
        "a small message",
        "a large message",
        "RWAY one-sided",
        "the name of a grant",
        "bytes of a read",
        "bytes of a write",
        "a short notice",
    ] {
        assert_eq!(proxy.has_seen(text.as_bytes()), !t.is_tls(), "{text:?}");
    }
}

/// The client sends a message and finishes, and the proxy does `damage` at each of their bytes in turn. Calls
/// `check` with the error that the receiver gets, after the message if that was whole.
fn damage_each_byte(t: &Target, damage: Damage, check: impl Fn(ringway::Error)) {
    let (mut a, mut b, proxy) = Proxy::pair(t, WHOLE_READS);
    let start = proxy.client_len();
    a.send(b"message").unwrap();
    next_message(&mut b);
    let message_len = proxy.client_len() - start;
    a.finish().unwrap();
    assert!(b.recv_timeout(HANG_TIMEOUT).unwrap().is_none());

    for offset in 0..proxy.client_len() - start {
        let (mut a, mut b, proxy) = Proxy::pair(t, WHOLE_READS);
        proxy.damage(offset, damage);
        a.send(b"message").unwrap();
        drop(a);
        if offset >= message_len {
            assert_eq!(next_message(&mut b), b"message");
        }
        match b.recv_timeout(HANG_TIMEOUT) {
            Err(error) => check(error),
            // rustls ignores the type and the version in the header of an encrypted record.
            Ok(received) => {
                assert!(
                    matches!((damage, offset % message_len), (Damage::FlipBit, 0..3)),
                    "at {offset}"
                );
                assert_eq!(received.as_deref(), (offset < message_len).then_some(&b"message"[..]));
            }
        }
    }
}

#[scenario(on(tls), because = "only TLS protects the stream")]
fn a_changed_byte_ends_the_connection_and_is_never_delivered(t: &Target) {
    damage_each_byte(t, Damage::FlipBit, |error| {
        // After a longer length in a record's header, the stream ends before that record does.
        let is_named = error.kind() == ErrorKind::Protocol && error.to_string().contains("TLS");
        assert!(is_named || error.kind() == ErrorKind::PeerLost, "{error:?}");
    });

    let (mut a, mut b, proxy) = Proxy::pair(t, WHOLE_READS);
    proxy.damage(200_000, Damage::FlipBit);
    a.send(&pattern(1, 300_000)).unwrap();
    assert_fails(b.recv_timeout(HANG_TIMEOUT), ErrorKind::Protocol, &["TLS", "decrypt"]);
    assert_fails(b.send(b"more"), ErrorKind::Protocol, &["TLS"]);
}

#[scenario(on(tls), because = "`rogue` has the same for TCP")]
fn a_stream_that_is_cut_at_any_byte_never_looks_finished(t: &Target) {
    damage_each_byte(t, Damage::Cut, |error| {
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}")
    });
}

/// Sends `count` messages each way at once, with each half on a thread of its own.
fn exchange((a, b): (ringway::Connection, ringway::Connection), sizes: Sizes, count: u64) {
    std::thread::scope(|scope| {
        for (mut tx, mut rx) in [a.into_split(), b.into_split()] {
            scope.spawn(move || {
                Traffic::new(seed(), sizes).send_until(&mut tx, count).unwrap();
                tx.close().unwrap();
            });
            scope.spawn(move || {
                let mut traffic = Traffic::new(seed(), sizes);
                traffic.receive_all(&mut rx).unwrap();
                assert_eq!(traffic.done, count);
            });
        }
    });
}

#[scenario(on(tls), because = "only TLS has records")]
fn records_may_arrive_in_any_pieces(t: &Target) {
    let (mut a, mut b, _proxy) = Proxy::pair(t, 1);
    assert_works(&mut a, &mut b);
    let (a, b, _proxy) = Proxy::pair(t, 1001);
    exchange((a, b), Sizes::MostlySmall, 300);
}

/// The target's settings, with keys that protect only a few records each.
fn with_short_lived_keys(t: &Target) -> Config {
    let provider = &t.certificates().provider;
    let usual = provider.cipher_suites.iter().find_map(|suite| suite.tls13()).unwrap();
    let common = CipherSuiteCommon { confidentiality_limit: 8, ..usual.common };
    let suite = Box::leak(Box::new(Tls13CipherSuite { common, ..*usual }));
    let cipher_suites = vec![SupportedCipherSuite::Tls13(suite)];
    let provider = Arc::new(CryptoProvider { cipher_suites, ..(**provider).clone() });
    Certificates { provider, ..t.certificates().clone() }.apply(Config::default())
}

#[scenario(on(tls), because = "only TLS has keys")]
fn keys_are_updated_in_streams_of_one_direction_and_of_both(t: &Target) {
    let config = with_short_lived_keys(t);
    let (mut a, mut b) = t.pair_with(&config);
    for index in 0..1000 {
        a.send(&pattern(index, 100)).unwrap();
        assert_eq!(next_message(&mut b), pattern(index, 100));
    }
    assert_works(&mut b, &mut a);
    exchange(t.pair_with(&config), Sizes::Mixed, 200);
}

#[scenario(on(tls), because = "only TLS must decrypt to find the stop frame")]
fn messages_in_front_of_a_stop_frame_that_was_found_still_wake_a_poller(t: &Target) {
    // The search for the frame is due eight times in the liveness time.
    let (a, b) = t.pair_with(&t.config().liveness(Duration::from_secs(2)).ring_size(4096));
    let ((mut a_tx, a_rx), (mut b_tx, b_rx)) = (a.into_split(), b.into_split());
    let mut poller = Poller::new().unwrap();
    let key = poller.insert(b_rx, Interest::READABLE);
    poller.wait(&mut Vec::new(), Some(Duration::from_millis(1))).unwrap();

    for index in 0..50 {
        a_tx.send(&pattern(index, 900)).unwrap();
    }
    drop(a_rx);
    eventually("the stop frame is found", || {
        b_tx.try_send(b"").is_err_and(|error| error.kind() == ErrorKind::Closed)
    });
    for index in 0..50 {
        let mut events = Vec::new();
        poller.wait(&mut events, Some(HANG_TIMEOUT)).unwrap();
        assert_eq!(events.len(), 1, "no event for message {index}");
        let message =
            poller.get_mut::<Receiver>(key).unwrap().recv_timeout(Duration::ZERO).unwrap().unwrap();
        assert_eq!(message[..], pattern(index, 900));
    }
}

#[scenario(on(tls), because = "only TLS reads ahead of the endpoint")]
fn notices_that_share_a_read_all_reach_an_endpoint_that_sleeps(t: &Target) {
    let (a, b) = t.pair_with(&t.config().wait(ringway::Wait::Sleep).ring_size(4096));
    let a = Endpoint::new(a).unwrap();
    for index in 0..1000 {
        a.notify(&pattern(index, 20)).unwrap();
    }
    let b = Endpoint::new(b).unwrap();
    for index in 0..1000 {
        assert_eq!(b.recv_notice_timeout(HANG_TIMEOUT).unwrap().unwrap(), pattern(index, 20));
    }
}
