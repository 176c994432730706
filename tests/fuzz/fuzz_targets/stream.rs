//! A real TCP connection on loopback is fed any bytes after a valid handshake. It must neither
//! panic nor hang, nor deliver more than it was sent.
#![no_main]

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;

use ringway::{Config, ErrorKind, Listener, Wait};

/// A request for the smallest ring, so that short inputs fill it, and messages of up to 64 KiB.
const REQUEST: &[u8; 32] =
    b"RWAY\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x0c\x09\x10\0\x10\0\0\0\0\0\x01\0";

static LISTENER: LazyLock<Listener> = LazyLock::new(|| {
    Listener::bind_with("tcp://127.0.0.1:0", &Config::default().wait(Wait::Sleep)).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[calls, split], bytes)) = bytes.split_first_chunk() else { return };
    let mut peer =
        TcpStream::connect(("127.0.0.1", LISTENER.local_addr().port().unwrap())).unwrap();
    peer.set_nodelay(true).unwrap();
    peer.write_all(REQUEST).unwrap();
    let mut connection = LISTENER.accept().unwrap();
    peer.read_exact(&mut [0; 32]).unwrap();

    // The input is sent in two parts, so that the receiver sees incomplete frames and payloads.
    let (early, late) = bytes.split_at(bytes.len() * usize::from(split) / 256);
    peer.write_all(early).unwrap();
    let mut received = 0;
    let _ = connection.try_drain(|message| received += message.len());
    // These fail if the connection has been reset for its first part.
    let _ = peer.write_all(late);
    let _ = peer.shutdown(Shutdown::Write);
    for turn in 0.. {
        // Each pair of bits in `calls` chooses a way to receive.
        let outcome = match calls.rotate_left(2 * turn) % 4 {
            0 => connection.recv().map(|message| message.map(|message| received += message.len())),
            1 => connection.drain(|message| received += message.len()).map(|count| count.map(drop)),
            call => {
                if call == 2 {
                    let _ = connection.wait_urgent();
                } else if let Ok(Some(len)) =
                    connection.peek().map(|next| next.map(|preview| preview.len))
                {
                    let _ = connection.land_in(connection.pool().alloc(len).unwrap());
                }
                connection
                    .recv_ref()
                    .map(|message| message.map(|message| received += message.len()))
            }
        };
        match outcome.map_err(|error| error.kind()) {
            Ok(Some(())) => assert!(received <= bytes.len() && (turn as usize) < bytes.len()),
            Ok(None) | Err(ErrorKind::Protocol | ErrorKind::PeerLost) => break,
            Err(kind) => panic!("{kind:?}"),
        }
    }
    // A reset leaves no socket in TIME_WAIT, so ports never run out.
    rustix::net::sockopt::set_socket_linger(&peer, Some(Duration::ZERO)).unwrap();
    connection.abort();
});
