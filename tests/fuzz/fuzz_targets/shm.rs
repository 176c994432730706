//! A real shared-memory connection whose peer writes any frames and shared words, and passes any files,
//! while the application goes on calling. It must neither panic nor hang, and may only fail as the
//! contract says.
#![no_main]

#[allow(dead_code)]
#[path = "../../tests/rogue_sockets/shm_files.rs"]
mod shm_files;
#[path = "../../tests/rogue_sockets/shm_script.rs"]
mod shm_script;

use std::sync::LazyLock;

use ringway::Listener;
use shm_script::{Tally, listeners, play};

static LISTENERS: LazyLock<[Listener; 2]> = LazyLock::new(listeners);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| play(&LISTENERS, bytes, &mut Tally::default()));
