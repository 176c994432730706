//! `ringway-pubsub` with default settings, and a bare connection. Both copy a small sample, and give an owned
//! one.

use std::thread::JoinHandle;

use ringway::{Connection, Listener};
use ringway_benches::{Result, check, fill, recv_owned, send_copy};
use ringway_pubsub::{Delivery, Sample};

use crate::feed::{Publish, SMALL, Shape, Subscribe, TOPIC};

pub(crate) struct Publisher {
    inner: ringway_pubsub::Publisher,
    len: usize,
}

impl Publisher {
    pub(crate) fn bind(address: &str, shape: Shape) -> Result<Self> {
        Ok(Self { inner: ringway_pubsub::Publisher::bind(address)?, len: shape.len })
    }
}

impl Publish for Publisher {
    fn address(&self) -> String {
        self.inner.local_addr().to_string()
    }

    fn wait_for_subscribers(&mut self, count: usize) -> Result {
        if self.inner.subscribers().len() == count {
            Ok(())
        } else {
            Err("a subscriber is missing".into())
        }
    }

    fn publish(&mut self, serial: u64) -> Result {
        if self.len == SMALL {
            let mut bytes = [0; SMALL];
            fill(&mut bytes, serial);
            return Ok(self.inner.publish(TOPIC, &bytes)?);
        }
        let mut buf = self.inner.pool().alloc(self.len)?;
        fill(&mut buf[..SMALL], serial);
        Ok(self.inner.publish_buf(TOPIC, buf)?)
    }
}

pub(crate) struct Subscriber {
    inner: ringway_pubsub::Subscriber,
    len: usize,
}

impl Subscriber {
    pub(crate) fn connect(address: &str, delivery: Delivery, shape: Shape) -> Result<Self> {
        Ok(Self {
            inner: ringway_pubsub::Subscriber::connect(address, TOPIC, delivery)?,
            len: shape.len,
        })
    }

    fn check(&self, sample: &Sample, serial: u64) {
        assert_eq!(sample.len(), self.len);
        check(&sample[..SMALL], SMALL, serial);
    }
}

impl Subscribe for Subscriber {
    fn recv(&mut self, serial: u64) -> Result {
        let sample = self.inner.recv()?.ok_or("the publisher has closed")?;
        self.check(&sample, serial);
        Ok(())
    }

    fn try_recv(&mut self, serial: u64) -> Result<u64> {
        let Some(sample) = self.inner.try_recv()?.message() else { return Ok(0) };
        self.check(&sample, serial + sample.missed());
        Ok(1 + sample.missed())
    }
}

pub(crate) struct BareSender {
    address: String,
    accepting: Option<JoinHandle<ringway::Result<Connection>>>,
    conn: Option<Connection>,
}

impl BareSender {
    pub(crate) fn bind(address: &str) -> Result<Self> {
        let listener = Listener::bind(address)?;
        let address = listener.local_addr().to_string();
        Ok(Self {
            address,
            accepting: Some(std::thread::spawn(move || listener.accept())),
            conn: None,
        })
    }
}

impl Publish for BareSender {
    fn address(&self) -> String {
        self.address.clone()
    }

    fn wait_for_subscribers(&mut self, _: usize) -> Result {
        let accepting = self.accepting.take().ok_or("it has one subscriber")?;
        self.conn = Some(accepting.join().expect("accepting does not panic")?);
        Ok(())
    }

    fn publish(&mut self, serial: u64) -> Result {
        send_copy(self.conn.as_mut().ok_or("nobody has connected")?, &mut [0; SMALL], serial)
    }
}

impl Subscribe for Connection {
    fn recv(&mut self, serial: u64) -> Result {
        recv_owned(self, SMALL, serial)
    }
}
