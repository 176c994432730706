//! Peers without the secret, which replay or reflect what they have seen, or pose as the listener.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::thread;

use ringway::{Config, Connection, ErrorKind, Listener};
use ringway_card_model::raw_verbs::*;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, scenario};

use super::handshake::{connect_raw, refusal};
use super::rdma_records::{assert_refused, rejection};
use super::records::{connect_to, send_request};
use super::wire::{RECORDS, handshake, read, read_step, step, with_byte};

const SECRET: &[u8] = b"a secret of more than 16 bytes";
const USER_DATA: &[u8] = b"a token";

fn config(t: &Target) -> Config {
    t.config().secret(SECRET).user_data(USER_DATA)
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// Connects a real client to a raw listener, whose side `serve` plays. Returns the outcomes of both.
fn against_raw_listener<T>(
    t: &Target,
    serve: impl FnOnce(File) -> T,
) -> (ringway::Result<Connection>, T) {
    let (address, accept): (_, Box<dyn Fn() -> OwnedFd>) = if t.is_shm() {
        let name = format!("raw-{}", fastrand::u64(..));
        let at = net::SocketAddr::from_abstract_name(format!("ringway/{name}")).unwrap();
        let listener = UnixListener::bind_addr(&at).unwrap();
        (format!("shm://{name}"), Box::new(move || listener.accept().unwrap().0.into()))
    } else {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("tcp://{}", listener.local_addr().unwrap());
        (address, Box::new(move || listener.accept().unwrap().0.into()))
    };
    thread::scope(|scope| {
        let client = scope.spawn(|| Connection::connect_with(address, &config(t)));
        let served = serve(accept().into());
        (client.join().unwrap(), served)
    })
}

/// Passes one step from `client` to `listener` and its answer back, and returns both payloads.
fn relay_step(mut client: &File, mut listener: &File) -> [Vec<u8>; 2] {
    let asked = read_step(client);
    listener.write_all(&step(&asked)).unwrap();
    let answered = read_step(listener);
    client.write_all(&step(&answered)).unwrap();
    [asked, answered]
}

fn read_request(mut client: &File) -> Vec<u8> {
    let mut request = read::<32>(client).to_vec();
    request.resize(32 + usize::from(request[7]), 0);
    client.read_exact(&mut request[32..]).unwrap();
    request
}

/// What crosses between a real client and `listener`: the nonces, the proofs, the user data, and the request.
fn record(t: &Target, listener: &Listener) -> ([[Vec<u8>; 2]; 3], Vec<u8>) {
    let upstream = connect_raw(listener);
    against_raw_listener(t, |client| {
        ([(); 3].map(|()| relay_step(&client, &upstream)), read_request(&client))
    })
    .1
}

#[scenario(on(shm, tcp), because = "the peer is a raw socket")]
fn a_recorded_client_cannot_be_replayed_and_holds_no_secret(t: &Target) {
    let listener = t.listen_with(&config(t));
    let (steps, request) = record(t, &listener);
    assert!(!contains(&[steps.concat().concat(), request.clone()].concat(), SECRET));
    let [[hello, challenge], [proof, _], _] = steps;

    // The old proof, the listener's own challenge in its place, and no proof at all.
    for reflects in [false, true] {
        let mut socket = connect_raw(&listener);
        socket.write_all(&step(&hello)).unwrap();
        let new_challenge = read_step(&socket);
        assert_ne!(new_challenge, challenge);
        socket.write_all(&step(if reflects { &new_challenge } else { &proof })).unwrap();
        assert!(refusal(socket).contains("permission denied"));
    }
    for sends_hello in [false, true] {
        let mut socket = connect_raw(&listener);
        if sends_hello {
            socket.write_all(&step(&hello)).unwrap();
            read_step(&socket);
        }
        send_request(t, &socket, &request);
        assert!(refusal(socket).contains("permission denied"));
    }
    assert!(listener.try_request().unwrap().is_none());
}

#[scenario(on(shm, tcp), because = "the peer is a raw socket")]
fn a_false_listener_that_replays_or_reflects_learns_no_user_data(t: &Target) {
    let ([[_, old_challenge], [_, old_proof], _], _) = record(t, &t.listen_with(&config(t)));
    for reflects in [false, true] {
        let (outcome, rest) = against_raw_listener(t, |mut client| {
            for recorded in [&old_challenge, &old_proof] {
                let asked = read_step(&client);
                assert!(!contains(&asked, USER_DATA));
                client.write_all(&step(if reflects { &asked } else { recorded })).unwrap();
            }
            client.read(&mut [0]).unwrap()
        });
        assert_fails(outcome, ErrorKind::PermissionDenied, &["the listener has not proved"]);
        assert_eq!(rest, 0);
    }
}

#[scenario(on(tcp), because = "the peer is a raw TCP socket")]
fn a_false_listener_cannot_skip_the_proof(t: &Target) {
    let acceptance = with_byte(handshake(1), 23, RECORDS);
    for answer in [handshake(1), acceptance.clone(), handshake(2), [step(b""), acceptance].concat()]
    {
        for scheme in ["tcp", "auto"] {
            let (outcome, received) = connect_to(scheme, &[&answer], &config(t));
            assert_fails(outcome, ErrorKind::PermissionDenied, &[]);
            assert!(!contains(&received, USER_DATA));
        }
    }
}

#[scenario(on(shm, tcp), because = "the peer is a raw socket")]
fn a_changed_request_or_answer_is_refused(t: &Target) {
    let listener = t.listen_with(&config(t));
    let relay_up_to_request = |client: &File| {
        let upstream = connect_raw(&listener);
        (0..3).for_each(|_| drop(relay_step(client, &upstream)));
        (upstream, read_request(client))
    };
    let (_, reason) = against_raw_listener(t, |client| {
        let (upstream, request) = relay_up_to_request(&client);
        // A smaller ring.
        send_request(t, &upstream, &with_byte(request, 20, 16));
        refusal(upstream)
    });
    assert!(reason.contains("permission denied"), "{reason}");
    assert!(listener.try_request().unwrap().is_none());

    let (outcome, ()) = against_raw_listener(t, |mut client| {
        let (upstream, request) = relay_up_to_request(&client);
        send_request(t, &upstream, &request);
        listener.request_timeout(HANG_TIMEOUT).unwrap().reject(b"no").unwrap();
        client.write_all(&with_byte(read_request(&upstream), 32, b'N')).unwrap();
    });
    assert_fails(outcome, ErrorKind::PermissionDenied, &[]);
}

#[scenario(on(shm, tcp), because = "the peer is a raw socket")]
fn clients_that_never_prove_the_secret_are_bounded(t: &Target) {
    let listener = t.listen_with(&config(t).backlog(4));
    let hello = [&b"\x03\x00\x10\x00"[..], &[0; 16]].concat();
    let mut stalled = Vec::from_iter((0..5).map(|_| {
        let mut socket = connect_raw(&listener);
        socket.write_all(&step(&hello)).unwrap();
        read_step(&socket);
        socket
    }));
    assert!(refusal(stalled.remove(0)).contains("Config::backlog"));
    assert_eq!(
        ringway::ping_with(listener.local_addr(), &config(t)).unwrap().health.waiting_requests,
        0
    );
}

/// Connects a real RDMA client to a raw listener that answers two fragments with `answer`.
fn against_raw_rdma_listener(
    t: &Target,
    mut answer: impl FnMut(Vec<u8>) -> Vec<u8>,
    refuses_third: bool,
) -> ringway::Result<Connection> {
    let raw_listener = Id::listen((t.ip(), 0)).unwrap();
    let address = format!("rdma://{}", SocketAddr::new(t.ip(), raw_listener.port()));
    thread::scope(|scope| {
        let client = scope.spawn(|| {
            t.enter();
            Connection::connect_with(&address, &config(t))
        });
        for round in 0..2 + usize::from(refuses_third) {
            let (id, event) = raw_listener.incoming().unwrap();
            let data =
                if round < 2 { answer(event.data) } else { with_byte(handshake(3), 23, RECORDS) };
            assert_eq!(verb!(rdma_reject(id.raw, data.as_ptr().cast(), data.len() as u8)), 0);
        }
        client.join().unwrap()
    })
}

#[scenario(on(model), fewer_cards, because = "the peer is written for the model")]
fn on_rdma_replay_and_reflection_fail_and_nothing_is_registered(t: &Target) {
    let listener = t.listen_with(&config(t));
    let mut recorded = Vec::new();
    let relay = |asked: Vec<u8>| {
        let answered = rejection(t, &listener, &asked);
        recorded.push([asked, answered.clone()]);
        answered
    };
    assert_fails(against_raw_rdma_listener(t, relay, true), ErrorKind::Refused, &[]);
    assert!(!contains(&recorded.concat().concat(), SECRET));

    // The same fragments under a new ticket.
    let with_ticket =
        |fragment: &[u8], ticket: &[u8]| [&fragment[..8], ticket, &fragment[16..]].concat();
    rejection(t, &listener, &with_ticket(&recorded[0][0], &[7; 8]));
    assert_refused(t, &listener, &with_ticket(&recorded[1][0], &[7; 8]), "permission denied");
    // The ticket of the session that has proved the secret, without the tag.
    let request = with_byte(with_byte(handshake(0), 23, RECORDS), 7, 24);
    assert_refused(
        t,
        &listener,
        &[&request[..], &recorded[0][0][8..16], &[0; 16]].concat(),
        "permission denied",
    );
    assert_refused(t, &listener, &handshake(0), "permission denied");
    assert!(listener.try_request().unwrap().is_none());
    assert_eq!(t.fabric().card(0).pinned_bytes(), 0);

    let mut answers = recorded.iter().map(|[_, answered]| answered);
    let replay = |asked: Vec<u8>| with_ticket(answers.next().unwrap(), &asked[8..16]);
    assert_fails(against_raw_rdma_listener(t, replay, false), ErrorKind::PermissionDenied, &[]);
    assert_fails(
        against_raw_rdma_listener(t, |asked| asked, false),
        ErrorKind::PermissionDenied,
        &[],
    );
}
