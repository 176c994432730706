//! A real shared-memory connection whose peer writes any frames and shared words, and passes any files,
//! while the application goes on calling. It must neither panic nor hang, and may only fail as the
//! contract says.
#![no_main]

use std::sync::LazyLock;

use ringway::Listener;
use ringway_shm_peer::script::{ScriptCounts, listeners, run_script};

static LISTENERS: LazyLock<[Listener; 2]> = LazyLock::new(listeners);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    run_script(&LISTENERS, bytes, &mut ScriptCounts::default());
});
