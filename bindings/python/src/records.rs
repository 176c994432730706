//! Ringway's plain structs, as the dataclasses of `ringway._records`.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use ringway::{Credentials, Info, PoolStats, RdmaInfo, RdmaMode, Stats};
use ringway_pubsub::{Delivery, SubscriberStatus};
use ringway_rpc::ServerStats;

type Record<'py> = PyResult<Bound<'py, PyAny>>;

/// Makes the dataclass `$class`, from the `$field`s of `$from` and the values after them.
macro_rules! record {
    ($py:ident, $class:literal, $from:ident { $($field:ident),* } $(, $name:ident: $value:expr)* $(,)?) => {{
        let fields = PyDict::new($py);
        $(fields.set_item(stringify!($field), &$from.$field)?;)*
        $(fields.set_item(stringify!($name), $value)?;)*
        $py.import("ringway._records")?.call_method($class, (), Some(&fields))
    }};
}

pub(crate) fn info<'py>(py: Python<'py>, info: &Info) -> Record<'py> {
    let passed_over = PyDict::new(py);
    for each in &info.passed_over {
        passed_over.set_item(each.backend.to_string(), &each.reason)?;
    }
    record!(py, "Info",
        info { ring_size, max_in_flight, max_message_size, max_ring_message_size, peer_data },
        backend: info.backend.to_string(),
        local_addr: info.local_addr.as_str(),
        peer_addr: info.peer_addr.as_str(),
        passed_over: passed_over,
        peer_certificates: certificates(py, &info.peer_certificates)?,
        peer_credentials: credentials(py, info.peer_credentials)?,
        rdma: info.rdma.as_ref().map(|rdma| rdma_info(py, rdma)).transpose()?,
    )
}

fn rdma_info<'py>(py: Python<'py>, info: &RdmaInfo) -> Record<'py> {
    use ringway::fabric::RoceVersion;
    record!(py, "RdmaInfo",
        info { device, port, mtu, max_inline, completion_vector, traffic_class },
        mode: if info.mode == RdmaMode::SendReceive { "send_receive" } else { "write_ring" },
        roce_version: info.roce_version.map(|version| if version == RoceVersion::V1 { 1 } else { 2 }),
    )
}

pub(crate) fn certificates<'py>(
    py: Python<'py>,
    chain: &[Vec<u8>],
) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, chain.iter().map(|certificate| PyBytes::new(py, certificate)))
}

pub(crate) fn credentials(
    py: Python<'_>,
    peer: Option<Credentials>,
) -> PyResult<Option<Bound<'_, PyAny>>> {
    peer.map(|peer| record!(py, "Credentials", peer { uid, gid, pid })).transpose()
}

/// Each half of a connection has the counters of its own direction.
pub(crate) fn stats<'py>(py: Python<'py>, sent: &Stats, received: &Stats) -> Record<'py> {
    record!(py, "Stats",
        sent { messages_sent, bytes_sent, stalls, doorbells, backlog_bytes, buffers_in_flight },
        messages_received: received.messages_received,
        bytes_received: received.bytes_received,
        copies: sent.copies + received.copies,
        sleeps: sent.sleeps + received.sleeps,
    )
}

pub(crate) fn pool_stats<'py>(py: Python<'py>, stats: &PoolStats) -> Record<'py> {
    record!(py, "PoolStats", stats { reserved_bytes, used_bytes, growths, registrations })
}

pub(crate) fn subscriber_status<'py>(py: Python<'py>, status: &SubscriberStatus) -> Record<'py> {
    let delivery = match status.delivery {
        Delivery::Newest(count) => count.into_pyobject(py)?.into_any(),
        Delivery::Latest => "latest".into_pyobject(py)?.into_any(),
        _ => "lossless".into_pyobject(py)?.into_any(),
    };
    record!(py, "SubscriberStatus",
        status { id, name, prefix, received, missed, lag },
        backend: status.backend.to_string(),
        peer_addr: status.peer_addr.as_str(),
        peer_credentials: credentials(py, status.peer_credentials)?,
        delivery: delivery,
    )
}

pub(crate) fn server_stats<'py>(py: Python<'py>, stats: &ServerStats) -> Record<'py> {
    record!(
        py,
        "ServerStats",
        stats {
            connections,
            refused_connections,
            calls,
            failed_calls,
            overloaded_calls,
            waiting_calls,
            pending_calls,
            pending_bytes
        },
    )
}
