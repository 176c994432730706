//! A relay between a client and its listener, which records the bytes and can damage the client's.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use ringway::Connection;
use ringway_tests::Target;

use super::support::{connect, place_of};

#[derive(Clone, Copy, Debug)]
pub(super) enum Damage {
    FlipBit,
    /// Ends the stream as an orderly close of the socket would.
    Cut,
}

/// One direction's bytes so far, and the damage that is due at an offset in them.
#[derive(Default)]
struct Direction {
    bytes: Vec<u8>,
    damage: Option<(usize, Damage)>,
}

/// Its threads end when both ends have closed.
pub(super) struct Proxy {
    from_client: Arc<Mutex<Direction>>,
    from_listener: Arc<Mutex<Direction>>,
}

impl Proxy {
    /// A client, a server end, and the proxy between them, which passes `piece_len` bytes at most at once.
    pub(super) fn pair(t: &Target, piece_len: usize) -> (Connection, Connection, Self) {
        let listener = t.listen();
        let place = place_of(&listener);
        let front = TcpListener::bind((t.ip(), 0)).unwrap();
        let address = format!("{}://{}", t.scheme(), front.local_addr().unwrap());
        let proxy = Self { from_client: Arc::default(), from_listener: Arc::default() };
        let (from_client, from_listener) = (proxy.from_client.clone(), proxy.from_listener.clone());
        thread::spawn(move || {
            let client = front.accept().unwrap().0;
            let server = TcpStream::connect(place).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| relay(&client, &server, &from_client, piece_len));
                relay(&server, &client, &from_listener, piece_len);
            });
        });
        let (client, server) = connect(&listener, &address, &t.config());
        (client, server, proxy)
    }

    /// Damages the client's stream after `offset` more bytes.
    pub(super) fn damage(&self, offset: usize, damage: Damage) {
        let mut direction = self.from_client.lock().unwrap();
        direction.damage = Some((direction.bytes.len() + offset, damage));
    }

    /// How many bytes the client has sent.
    pub(super) fn client_len(&self) -> usize {
        self.from_client.lock().unwrap().bytes.len()
    }

    /// Whether `bytes` have passed in either direction.
    pub(super) fn has_seen(&self, bytes: &[u8]) -> bool {
        [&self.from_client, &self.from_listener].iter().any(|direction| {
            direction.lock().unwrap().bytes.windows(bytes.len()).any(|window| window == bytes)
        })
    }
}

fn relay(mut from: &TcpStream, mut to: &TcpStream, direction: &Mutex<Direction>, piece_len: usize) {
    to.set_nodelay(true).unwrap();
    let mut buffer = vec![0; piece_len];
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let mut piece = &mut buffer[..len];
        let mut direction = direction.lock().unwrap();
        let start = direction.bytes.len();
        direction.bytes.extend_from_slice(piece);
        let damage = direction.damage.take_if(|(offset, _)| *offset < start + len);
        drop(direction);
        match damage {
            Some((offset, Damage::FlipBit)) => piece[offset - start] ^= 1,
            Some((offset, Damage::Cut)) => piece = &mut piece[..offset - start],
            None => {}
        }
        if to.write_all(piece).is_err() || matches!(damage, Some((_, Damage::Cut))) {
            break;
        }
    }
    // It fails if that end has gone.
    let _ = to.shutdown(Shutdown::Write);
}
