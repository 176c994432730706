//! Pools.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ringway::Pool;

use crate::arguments::{self, new_handle, output, required};
use crate::boundary::{self, call, get};
use crate::buf::ringway_buf;
use crate::owner::{Owner, ringway_release_fn};
use crate::result::ringway_result;
use crate::timeout::{Timeout, optional_duration, ringway_duration};

/// Memory for large messages. It lasts as long as any handle, buffer or connection uses it.
#[derive(Debug)]
pub struct ringway_pool(pub(crate) Pool);

/// Makes an empty pool that may grow to `limit` bytes, for `ringway_config_pool`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_pool_new(
    limit: usize,
    pool: Option<&mut MaybeUninit<*mut ringway_pool>>,
) -> ringway_result {
    call(|| {
        let pool = output(pool, "pool")?;
        *pool = new_handle(ringway_pool(Pool::with_limit(limit)));
        Ok(())
    })
}

/// Allocates a buffer of `len` bytes, aligned to 64 and not cleared. At the pool's limit it waits
/// for the buffers in flight, and gives `RINGWAY_POOL_EXHAUSTED` if there are none.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_pool_alloc(
    pool: Option<&ringway_pool>,
    len: usize,
    timeout: ringway_duration,
    buf: Option<&mut MaybeUninit<*mut ringway_buf>>,
) -> ringway_result {
    call(|| {
        let buf = output(buf, "buf")?;
        let pool = &required(pool, "pool")?.0;
        let timeout = Timeout::new(timeout)?;
        let allocated = match timeout.limit() {
            Some(time) => pool.alloc_timeout(len, time),
            None => pool.alloc(len),
        };
        *buf = new_handle(ringway_buf(allocated.map_err(|error| timeout.failure(error))?));
        Ok(())
    })
}

/// Makes a buffer of this pool from memory of your own. Until `release` is called, the memory must
/// stay valid, and be used only while you hold the buffer. `release` may be NULL for memory that is
/// never freed. It is not called if this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_pool_register(
    pool: Option<&ringway_pool>,
    data: *mut c_void,
    len: usize,
    release: ringway_release_fn,
    context: *mut c_void,
    buf: Option<&mut MaybeUninit<*mut ringway_buf>>,
) -> ringway_result {
    call(|| {
        let buf = output(buf, "buf")?;
        let pool = &required(pool, "pool")?.0;
        let memory = arguments::memory(data.cast(), len, "data")?;
        // SAFETY: the header asks the same of the caller.
        let registered = unsafe { pool.register(memory, Owner::new(release, context)) };
        *buf = new_handle(ringway_buf(registered));
        Ok(())
    })
}

/// The most memory that the pool takes, in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_pool_limit(pool: Option<&ringway_pool>) -> usize {
    get(|| Ok(required(pool, "pool")?.0.limit()))
}

/// Returns to the system, at once, the chunks in which no buffer is in use.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_pool_trim(pool: Option<&ringway_pool>) -> ringway_result {
    call(|| {
        required(pool, "pool")?.0.trim();
        Ok(())
    })
}

/// How long the pool keeps memory that is not used: 10 s by default, or `RINGWAY_FOREVER`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_pool_set_idle_timeout(
    pool: Option<&ringway_pool>,
    time: ringway_duration,
) -> ringway_result {
    call(|| {
        required(pool, "pool")?.0.set_idle_timeout(optional_duration(time, "time")?);
        Ok(())
    })
}

/// Whether new chunks take reserved huge pages. It is off by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_pool_set_huge_pages(
    pool: Option<&ringway_pool>,
    enabled: bool,
) -> ringway_result {
    call(|| {
        required(pool, "pool")?.0.set_huge_pages(enabled);
        Ok(())
    })
}

/// Frees this handle.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_pool_free(pool: Option<Box<ringway_pool>>) {
    boundary::free(pool);
}
