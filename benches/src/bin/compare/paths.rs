//! The ways in which a program can send and receive with Ringway.

use ringway::{Config, Connection, RdmaMode, Wait};
use ringway_benches::{Result, check, fill, recv_in_place, recv_owned, send_copy, send_in_place};

use crate::workload::{BoxedEndpoint, Channel};

/// Messages for one doorbell.
const BATCH: u64 = 32;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ringway {
    pub(crate) address: String,
    pub(crate) path: Path,
    pub(crate) wait: Wait,
    pub(crate) mode: RdmaMode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Path {
    /// `send` and `recv`.
    Plain,
    /// `send` and `recv_ref`.
    Borrowed,
    /// `reserve` and `recv_ref`.
    InPlace,
    /// `batch` and `drain`.
    Batched,
    /// `send_buf` and `recv_ref`, with no byte of the payload written or read.
    Untouched,
}

impl Path {
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Plain => "Ringway",
            Self::Borrowed => "Ringway, recv_ref",
            Self::InPlace => "Ringway, in place",
            Self::Batched => "Ringway, batched",
            Self::Untouched => "Ringway, untouched",
        }
    }
}

impl Ringway {
    pub(crate) fn is_tls(&self) -> bool {
        self.address.starts_with("tls://")
    }

    pub(crate) fn config(&self) -> Config {
        Config::default().wait(self.wait).rdma_mode(self.mode)
    }

    pub(crate) fn endpoint(&self, conn: Connection, len: usize) -> BoxedEndpoint {
        match self.path {
            Path::Plain => Box::new(Plain { conn, buffer: vec![0; len] }),
            Path::Borrowed => Box::new(Borrowed(Plain { conn, buffer: vec![0; len] })),
            Path::InPlace => Box::new(InPlace(conn)),
            Path::Batched => Box::new(Batched(conn)),
            Path::Untouched => Box::new(Untouched(conn)),
        }
    }
}

struct Plain {
    conn: Connection,
    buffer: Vec<u8>,
}

impl Channel for Plain {
    #[inline]
    fn send(&mut self, _: usize, serial: u64) -> Result {
        send_copy(&mut self.conn, &mut self.buffer, serial)
    }

    #[inline]
    fn recv(&mut self, len: usize, serial: u64) -> Result {
        recv_owned(&mut self.conn, len, serial)
    }
}

struct Borrowed(Plain);

impl Channel for Borrowed {
    #[inline]
    fn send(&mut self, len: usize, serial: u64) -> Result {
        self.0.send(len, serial)
    }

    #[inline]
    fn recv(&mut self, len: usize, serial: u64) -> Result {
        recv_in_place(&mut self.0.conn, len, serial)
    }
}

struct InPlace(Connection);

impl Channel for InPlace {
    #[inline]
    fn send(&mut self, len: usize, serial: u64) -> Result {
        send_in_place(&mut self.0, len, serial)
    }

    #[inline]
    fn recv(&mut self, len: usize, serial: u64) -> Result {
        recv_in_place(&mut self.0, len, serial)
    }
}

struct Batched(Connection);

impl Channel for Batched {
    fn send(&mut self, len: usize, serial: u64) -> Result {
        send_in_place(&mut self.0, len, serial)
    }

    fn recv(&mut self, len: usize, serial: u64) -> Result {
        recv_in_place(&mut self.0, len, serial)
    }

    fn send_many(&mut self, len: usize, count: u64) -> Result {
        for first in (0..count).step_by(BATCH as usize) {
            let mut batch = self.0.batch();
            for serial in first..count.min(first + BATCH) {
                let mut slot = batch.reserve(len)?;
                fill(&mut slot, serial);
                slot.send()?;
            }
        }
        Ok(())
    }

    fn recv_many(&mut self, len: usize, count: u64) -> Result {
        let mut serial = 0;
        while serial < count {
            let drained = self.0.drain(|message| {
                check(message, len, serial);
                serial += 1;
            });
            drained?.ok_or("closed")?;
        }
        Ok(())
    }
}

struct Untouched(Connection);

impl Channel for Untouched {
    fn send(&mut self, len: usize, _: u64) -> Result {
        let buf = self.0.pool().alloc(len)?;
        Ok(self.0.send_buf(buf)?)
    }

    fn recv(&mut self, len: usize, _: u64) -> Result {
        assert_eq!(self.0.recv_ref()?.ok_or("closed")?.len(), len);
        Ok(())
    }
}
