//! ZeroMQ's XPUB and SUB sockets, with one I/O thread in each process. The topic starts the one frame of a
//! message, which is quicker than a frame of its own. There is no high-water mark, so nothing is lost.

use std::sync::atomic::{AtomicU32, Ordering};

use ringway_benches::{Result, check, fill, keep_freed_memory};

use crate::feed::{Publish, SMALL, Subscribe, TOPIC};

pub(crate) struct Publisher {
    socket: zmq::Socket,
    address: String,
    buffer: Vec<u8>,
}

impl Publisher {
    pub(crate) fn bind(scheme: &str) -> Result<Self> {
        static FEEDS: AtomicU32 = AtomicU32::new(0);
        keep_freed_memory();
        let socket = zmq::Context::new().socket(zmq::XPUB)?;
        socket.set_sndhwm(0)?;
        socket.set_linger(0)?;
        socket.set_xpub_verbose(true)?;
        let ipc = format!(
            "ipc://@ringway-bench-{}-{}",
            std::process::id(),
            FEEDS.fetch_add(1, Ordering::Relaxed)
        );
        socket.bind(if scheme == "shm" { &ipc } else { "tcp://127.0.0.1:*" })?;
        let address = socket.get_last_endpoint()?.map_err(|_| "the address is not UTF-8")?;
        Ok(Self { socket, address, buffer: [TOPIC.as_bytes(), &[0; SMALL]].concat() })
    }
}

impl Publish for Publisher {
    fn address(&self) -> String {
        self.address.clone()
    }

    fn wait_for_subscribers(&mut self, count: usize) -> Result {
        Ok((0..count).try_for_each(|_| self.socket.recv_bytes(0).map(drop))?)
    }

    fn publish(&mut self, serial: u64) -> Result {
        fill(&mut self.buffer[TOPIC.len()..], serial);
        Ok(self.socket.send(&self.buffer[..], 0)?)
    }
}

pub(crate) struct Subscriber {
    socket: zmq::Socket,
    message: zmq::Message,
}

impl Subscriber {
    pub(crate) fn connect(address: &str) -> Result<Self> {
        keep_freed_memory();
        let socket = zmq::Context::new().socket(zmq::SUB)?;
        socket.set_rcvhwm(0)?;
        socket.set_linger(0)?;
        socket.set_subscribe(TOPIC.as_bytes())?;
        socket.connect(address)?;
        Ok(Self { socket, message: zmq::Message::new() })
    }
}

impl Subscribe for Subscriber {
    fn recv(&mut self, serial: u64) -> Result {
        self.socket.recv(&mut self.message, 0)?;
        check(&self.message[TOPIC.len()..], SMALL, serial);
        Ok(())
    }
}
