//! Building a connection on a socket whose handshake has finished.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use ringway_ring::Kind;
use rustix::net;

use super::burst::SendingThread;
use super::driver::Tcp;
use super::frames::control_frame;
use super::input::Input;
use super::recv::TcpRecv;
use super::send::TcpSend;
use super::socket::TcpSocket;
use super::stream::TcpStream;
use super::write_queue::WriteQueue;
use crate::address::{Address, Backend};
use crate::backend::{AnySendBackend, CommonState, ConnParts, Info};
use crate::config::Config;
use crate::error::{ErrorContext, Result};
use crate::pool::retry_on_memory_shortage;
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::{OwnedPages, Pages, RecvRing, SendRing};
use crate::wire::handshake::{Handshake, Params};

pub(crate) fn local_addr(socket: impl AsFd) -> Result<SocketAddr> {
    net::getsockname(socket).and_then(SocketAddr::try_from).cannot("learn the socket's address")
}

/// Builds one end. `ours` and `theirs` are the two handshakes, whose `address` fields hold the
/// numbers that mark each end's stop frame.
pub(crate) fn assemble(
    stream: &TcpStream,
    peer: Address,
    params: Params,
    ours: &Handshake,
    theirs: &Handshake,
    config: &Config,
) -> Result<ConnParts> {
    let local = Address::from_socket(peer.scheme(), local_addr(stream)?);
    let new_ring = || {
        let mapping = retry_on_memory_shortage(|| {
            Mapping::private(Pages::ring_mapping_len(params.ring_size))
        });
        mapping
            .map(|mapping| OwnedPages::new(mapping).into_part(Pages::ring_range(params.ring_size)))
    };
    let send_ring = SendRing::new(new_ring()?);
    let (recv_ring, buffer_key) = RecvRing::with_key(new_ring()?);
    let common = CommonState::new(peer.clone(), params, config.pool_for(Backend::Tcp), config)?;
    let tcp = Arc::new(Tcp {
        socket: TcpSocket {
            common: common.clone(),
            fd: stream.fd.clone(),
            channel: stream.channel(),
            input: Mutex::new(Input::new(
                control_frame(Kind::Stop, Some(theirs.address)),
                buffer_key,
            )),
        },
        write_queue: Mutex::new(WriteQueue::new(send_ring.pages().clone(), &common)),
        sending_thread: SendingThread::default(),
        our_stop_frame: control_frame(Kind::Stop, Some(ours.address)),
        has_stopped: AtomicBool::new(false),
        reset_deadline: OnceLock::new(),
    });
    Ok(ConnParts {
        common,
        info: Info::new(local, peer, params, &theirs.data),
        send_backend: AnySendBackend::Tcp(TcpSend::new(tcp.clone())),
        send_ring,
        recv_backend: Box::new(TcpRecv::new(tcp.clone())),
        recv_ring,
        is_recv_ring_peer_writable: false,
        driver: tcp,
    })
}
