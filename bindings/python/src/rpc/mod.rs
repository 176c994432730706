//! Calls by number, as a client and as a server.

mod client;
mod server;

pub(crate) use client::{CallId, Client, Reply, connect_client};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use ringway_rpc::Metadata;
pub(crate) use server::{Call, CallReceiver, Server, serve};

use crate::outgoing::ByteString;

/// The metadata that Python gives, as names and values.
fn metadata_entries(
    metadata: Option<&Bound<'_, PyMapping>>,
) -> PyResult<Vec<(String, ByteString)>> {
    metadata.map_or(Ok(Vec::new()), |metadata| metadata.items()?.extract())
}

fn metadata_dict<'py>(py: Python<'py>, metadata: &Metadata) -> PyResult<Bound<'py, PyDict>> {
    pyo3::types::IntoPyDict::into_py_dict(metadata.iter(), py)
}
