//! The linker's options for the shared library.

fn main() {
    // The number changes only if a program that was linked before would break.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libringway.so.0");
    // The background thread and the handlers for exit and fork outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
