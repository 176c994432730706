//! ZeroMQ's PAIR sockets, with one I/O thread in each process. Like Ringway's plain path, the sender
//! fills a buffer of its own, and the receiver gets a message that it could keep.

use ringway_benches::{Result, check, fill, keep_freed_memory};

use crate::workload::{BoxedEndpoint, Channel};

/// The high-water mark lets this many bytes queue, within the two limits below, which count messages.
/// The three are the best of marks from 2 to 100,000, measured at sizes from 64 B to 1 MiB.
const QUEUE_BYTES: usize = 1 << 20;
const SHORTEST_QUEUE: usize = 4;
const LONGEST_QUEUE: usize = 4000;

struct ZeroMqEnd {
    socket: zmq::Socket,
    buffer: Vec<u8>,
    message: zmq::Message,
}

impl ZeroMqEnd {
    fn new(len: usize) -> Result<Self> {
        keep_freed_memory();
        let socket = zmq::Context::new().socket(zmq::PAIR)?;
        let high_water_mark = (QUEUE_BYTES / len).clamp(SHORTEST_QUEUE, LONGEST_QUEUE) as i32;
        socket.set_sndhwm(high_water_mark)?;
        socket.set_rcvhwm(high_water_mark)?;
        socket.set_linger(0)?;
        Ok(Self { socket, buffer: vec![0; len], message: zmq::Message::new() })
    }

    fn send_with(&mut self, serial: u64, flags: i32) -> Result {
        fill(&mut self.buffer, serial);
        Ok(self.socket.send(&self.buffer[..], flags)?)
    }
}

/// Returns the bound end, and the address to [`connect`] to.
pub(crate) fn bind(endpoint: &str, len: usize) -> Result<(BoxedEndpoint, String)> {
    let end = ZeroMqEnd::new(len)?;
    end.socket.bind(endpoint)?;
    let address = end.socket.get_last_endpoint()?.map_err(|_| "the address is not UTF-8")?;
    Ok((Box::new(end), address))
}

pub(crate) fn connect(address: &str, len: usize) -> Result<BoxedEndpoint> {
    let end = ZeroMqEnd::new(len)?;
    end.socket.connect(address)?;
    Ok(Box::new(end))
}

impl Channel for ZeroMqEnd {
    fn send(&mut self, _: usize, serial: u64) -> Result {
        self.send_with(serial, 0)
    }

    /// The parts of a multipart message share one write.
    fn send_first_part(&mut self, _: usize, serial: u64) -> Result {
        self.send_with(serial, zmq::SNDMORE)
    }

    fn recv(&mut self, len: usize, serial: u64) -> Result {
        self.socket.recv(&mut self.message, 0)?;
        check(&self.message, len, serial);
        Ok(())
    }
}
