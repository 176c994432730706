//! Loads the libraries, once per process. They are never unloaded, so the function table stays
//! valid until the process ends.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use crate::Api;

static TABLE: OnceLock<Result<Api, LoadError>> = OnceLock::new();

/// Returns the function table, loading the libraries on the first call.
///
/// # Errors
///
/// A library is missing or too old. Later calls give the same answer.
pub fn api() -> Result<&'static Api, &'static LoadError> {
    TABLE.get_or_init(|| Api::resolve(&VERBS.load()?, &CM.load()?)).as_ref()
}

/// Puts `api` in place of the libraries. Returns false, and does nothing, if a table is in use.
///
/// # Safety
///
/// Each function must keep the contract of the C function of its name.
#[cfg(feature = "stand-in")]
#[doc(hidden)]
pub unsafe fn install(api: &'static Api) -> bool {
    TABLE.set(Ok(*api)).is_ok()
}

/// A shared library, and the packages that make it work.
#[derive(Debug)]
struct Library {
    soname: &'static str,
    debian: &'static str,
    fedora: &'static str,
}

// Debian ships the drivers in a separate package, `ibverbs-providers`. Without it no device is
// listed.
static VERBS: Library = Library {
    soname: "libibverbs.so.1",
    debian: "libibverbs1 ibverbs-providers librdmacm1",
    fedora: "libibverbs librdmacm",
};
static CM: Library =
    Library { soname: "librdmacm.so.1", debian: "librdmacm1", fedora: "librdmacm" };

impl Library {
    fn load(&'static self) -> Result<LoadedLibrary, LoadError> {
        // SAFETY: the initialisers of the rdma-core libraries have no preconditions.
        let handle = unsafe { libloading::Library::new(self.soname) };
        Ok(LoadedLibrary {
            library: self,
            handle: ManuallyDrop::new(handle.map_err(|e| self.error(&e))?),
        })
    }

    fn error(&'static self, cause: &libloading::Error) -> LoadError {
        LoadError { library: self, cause: cause.to_string() }
    }
}

/// An open library. `ManuallyDrop` keeps it loaded.
pub(crate) struct LoadedLibrary {
    library: &'static Library,
    handle: ManuallyDrop<libloading::Library>,
}

impl LoadedLibrary {
    /// Looks up the default version of a function, which has the current struct layouts.
    ///
    /// # Safety
    ///
    /// `F` is the type of that function.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, LoadError> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.handle.get::<F>(name.as_bytes()) };
        symbol.map(|function| *function).map_err(|e| self.library.error(&e))
    }
}

/// A library could not be loaded. The text names it and the packages to install.
#[derive(Clone, Debug)]
pub struct LoadError {
    library: &'static Library,
    cause: String,
}

impl LoadError {
    /// The file name of the library, such as `libibverbs.so.1`.
    pub fn library(&self) -> &'static str {
        self.library.soname
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Library { soname, debian, fedora } = self.library;
        write!(
            f,
            "cannot load {soname} ({}); install it with `apt install {debian}` on Debian or \
             Ubuntu, or `dnf install {fedora}` on Fedora",
            self.cause
        )
    }
}

impl std::error::Error for LoadError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_its_packages() {
        static ABSENT: Library = Library { soname: "libringway-absent.so.1", ..CM };
        let text = ABSENT.load().err().unwrap().to_string();
        for part in ["libringway-absent.so.1", "apt install librdmacm1", "dnf install librdmacm"] {
            assert!(text.contains(part), "{text}");
        }
    }

    #[test]
    fn a_library_that_lacks_a_function_is_an_error_that_names_it() {
        static OTHER: Library = Library { soname: "libc.so.6", ..VERBS };
        let other = OTHER.load().unwrap();
        let text = Api::resolve(&other, &other).unwrap_err().to_string();
        assert!(text.contains("ibv_get_device_list"), "{text}");
    }
}
