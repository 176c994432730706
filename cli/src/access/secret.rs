//! Reading the secret from a file or from the environment.

use std::env;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use crate::exit::{Failure, Result, Status};

const VARIABLE: &str = "RINGWAY_SECRET";
/// A longer file is a mistake, such as /dev/urandom.
const MAX_FILE_LEN: usize = 64 << 10;

/// The secret in `file`, or else in the environment. An empty one is left for the library to refuse, since
/// it is more likely a failed substitution than a wish to let everyone in.
pub(super) fn read(file: Option<&Path>) -> Result<Option<Vec<u8>>> {
    let secret = match file {
        Some(file) => Some(read_file(file)?),
        None => env::var_os(VARIABLE).map(OsStringExt::into_vec),
    };
    // A Kubernetes secret made from a file keeps its line ending in a variable too.
    Ok(secret.map(|secret| without_line_ending(&secret).to_vec()))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let usage = |why: String| {
        Failure::new(
            Status::Usage,
            format_args!("cannot read the secret in {}: {why}", path.display()),
        )
    };
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(MAX_FILE_LEN as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| usage(cause.to_string()))? > MAX_FILE_LEN {
        return Err(usage(format!("it has over {MAX_FILE_LEN} bytes")));
    }
    Ok(bytes)
}

fn without_line_ending(bytes: &[u8]) -> &[u8] {
    bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(bytes)
}
