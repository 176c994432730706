//! One of the two processes, and the control socket whose lines of text keep them in step.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;

use ringway::{Config, Connection, Listener, RdmaMode};

pub(crate) struct Side {
    /// An address to listen at, which picks a free name or port.
    pub(crate) address: String,
    pub(crate) is_listener: bool,
    mode: RdmaMode,
    control: BufReader<UnixStream>,
    child: Option<Child>,
}

impl Side {
    pub(crate) fn new(
        address: &str,
        mode: RdmaMode,
        is_listener: bool,
        control: UnixStream,
        child: Option<Child>,
    ) -> Self {
        Self { address: address.into(), is_listener, mode, control: BufReader::new(control), child }
    }

    pub(crate) fn is_parent(&self) -> bool {
        self.child.is_some()
    }

    /// The default settings. Only the parent asks for the RDMA mode, so the child has to adopt it from
    /// the handshake, both as a client and as a listener.
    pub(crate) fn config(&self) -> Config {
        let mode = if self.is_parent() { self.mode } else { RdmaMode::WriteRing };
        Config::default().rdma_mode(mode)
    }

    /// `count` on sockets, and a tenth of it on RDMA, which is usually emulated.
    pub(crate) fn scale(&self, count: usize) -> usize {
        if self.address.starts_with("rdma") { count / 10 } else { count }
    }

    pub(crate) fn send_line(&mut self, text: impl Display) {
        writeln!(self.control.get_mut(), "{text}").expect("the other side has ended");
    }

    pub(crate) fn recv_line(&mut self) -> String {
        let mut line = String::new();
        self.control.read_line(&mut line).unwrap();
        line.strip_suffix('\n').expect("the other side has ended").into()
    }

    /// Waits until the other side has called this too.
    pub(crate) fn barrier(&mut self) {
        self.send_line("barrier");
        assert_eq!(self.recv_line(), "barrier");
    }

    /// Listens, and tells the other side where.
    pub(crate) fn listen(&mut self, config: &Config) -> Listener {
        let listener = Listener::bind_with(&self.address, config).unwrap();
        self.send_line(listener.local_addr());
        listener
    }

    pub(crate) fn connect(&mut self) -> Connection {
        self.connect_with(&self.config())
    }

    /// This side's end of a new connection.
    pub(crate) fn connect_with(&mut self, config: &Config) -> Connection {
        let conn = if self.is_listener {
            self.listen(config).accept().unwrap()
        } else {
            Connection::connect_with(self.recv_line(), config).unwrap()
        };
        if let Some(rdma) = &conn.info().rdma {
            assert_eq!(rdma.mode, self.mode);
        }
        conn
    }

    /// In the parent, kills the child and waits until it is gone.
    pub(crate) fn kill_child(&mut self) {
        if let Some(child) = &mut self.child {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        self.kill_child();
    }
}
