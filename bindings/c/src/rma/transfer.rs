//! Reads and writes.

use std::mem::MaybeUninit;

use ringway::rma::{Endpoint, Layout, Region, Remote, Transfer};

use super::endpoint::ringway_endpoint;
use super::grant::ringway_remote;
use super::layout::ringway_layout;
use super::region::ringway_region;
use crate::arguments::{new_handle, output, required};
use crate::boundary::{self, Failure, Result, call};
use crate::result::ringway_result;
use crate::timeout::{Timeout, ringway_duration};

/// A read or a write that has started. It holds its local bytes until it has completed.
#[derive(Debug)]
pub struct ringway_transfer(Transfer);

/// The arguments that a read and a write share.
struct Arguments<'a> {
    endpoint: &'a Endpoint,
    remote: &'a Remote,
    there: &'a Layout,
    region: &'a Region,
    here: &'a Layout,
}

impl<'a> Arguments<'a> {
    fn new(
        endpoint: Option<&'a ringway_endpoint>,
        remote: Option<&'a ringway_remote>,
        there: Option<&'a ringway_layout>,
        region: Option<&'a ringway_region>,
        here: Option<&'a ringway_layout>,
    ) -> Result<Self> {
        Ok(Self {
            endpoint: &required(endpoint, "endpoint")?.endpoint,
            remote: &required(remote, "remote")?.remote,
            there: &required(there, "there")?.0,
            region: &required(region, "region")?.0,
            here: &required(here, "here")?.0,
        })
    }
}

/// Starts to copy the bytes at `there` in the peer's region to those at `here` in `region`. The two
/// layouts must have the same length. The timeout is for room among the 1,024 transfers in flight.
/// If it fails, nothing has been written.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_read(
    endpoint: Option<&ringway_endpoint>,
    remote: Option<&ringway_remote>,
    there: Option<&ringway_layout>,
    region: Option<&ringway_region>,
    here: Option<&ringway_layout>,
    timeout: ringway_duration,
    transfer: Option<&mut MaybeUninit<*mut ringway_transfer>>,
) -> ringway_result {
    call(|| {
        let transfer = output(transfer, "transfer")?;
        let Arguments { endpoint, remote, there, region, here } =
            Arguments::new(endpoint, remote, there, region, here)?;
        *transfer = new_handle(ringway_transfer(match Timeout::new(timeout)? {
            Timeout::Zero => endpoint.try_read(remote, there, region, here),
            Timeout::After(time) => endpoint.read_timeout(remote, there, region, here, time),
            Timeout::Never => endpoint.read(remote, there, region, here),
        }?));
        Ok(())
    })
}

/// Like `ringway_endpoint_read`, from `here` to `there`. Tell the peer by a notice, which may be sent
/// at once: on RDMA a completed write has only reached the peer's card.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_endpoint_write(
    endpoint: Option<&ringway_endpoint>,
    remote: Option<&ringway_remote>,
    there: Option<&ringway_layout>,
    region: Option<&ringway_region>,
    here: Option<&ringway_layout>,
    timeout: ringway_duration,
    transfer: Option<&mut MaybeUninit<*mut ringway_transfer>>,
) -> ringway_result {
    call(|| {
        let transfer = output(transfer, "transfer")?;
        let Arguments { endpoint, remote, there, region, here } =
            Arguments::new(endpoint, remote, there, region, here)?;
        *transfer = new_handle(ringway_transfer(match Timeout::new(timeout)? {
            Timeout::Zero => endpoint.try_write(remote, there, region, here),
            Timeout::After(time) => endpoint.write_timeout(remote, there, region, here, time),
            Timeout::Never => endpoint.write(remote, there, region, here),
        }?));
        Ok(())
    })
}

/// Waits until the transfer has completed. After a timeout it goes on. After an error any part of the
/// destination may have been written.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_transfer_wait(
    transfer: Option<&ringway_transfer>,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        let transfer = &required(transfer, "transfer")?.0;
        match Timeout::new(timeout)? {
            Timeout::Zero => transfer.try_wait()?.then_some(()).ok_or(Failure::WouldBlock),
            Timeout::After(time) => Ok(transfer.wait_timeout(time)?),
            Timeout::Never => Ok(transfer.wait()?),
        }
    })
}

/// Frees this handle. The transfer goes on.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_transfer_free(transfer: Option<Box<ringway_transfer>>) {
    boundary::free(transfer);
}
