//! What each back end gives to one-sided access, beside its messages.

use super::rdma::RdmaPort;
use super::shm::ShmPort;
use super::tcp::TcpPort;

pub(crate) enum OneSidedPort {
    /// A way to pass the files of regions.
    Shm(ShmPort),
    /// The queue pair, for RDMA reads and writes.
    Rdma(RdmaPort),
    /// The stream of bytes, without frames.
    Tcp(TcpPort),
}
