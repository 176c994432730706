//! Sets `cfg(has_rma)` if the tree that this crate has been copied into has `ringway::rma`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(has_rma)");
    if std::path::Path::new("../../transport/src/rma").exists() {
        println!("cargo::rustc-cfg=has_rma");
    }
}
