//! The control channel between a test and its peer.

use std::fmt::Display;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// Carries lines of text, which do not pass through Ringway.
#[derive(Clone, Debug)]
pub(super) struct ControlChannel(Arc<UnixStream>);

impl ControlChannel {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self(Arc::new(socket))
    }

    pub(super) fn send_line(&self, text: impl Display) {
        (&*self.0).write_all(format!("{text}\n").as_bytes()).expect("the other side has ended");
    }

    /// Reads byte by byte: a buffer would keep the next line from a clone or a forked child.
    pub(super) fn recv_line(&self) -> String {
        let mut line = Vec::new();
        loop {
            let mut byte = [0];
            (&*self.0).read_exact(&mut byte).expect("the other side ended without sending a line");
            match byte {
                [b'\n'] => return String::from_utf8(line).unwrap(),
                [byte] => line.push(byte),
            }
        }
    }
}
