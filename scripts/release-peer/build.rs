//! Sets a `cfg` for each capability that the tree has which this crate has been copied into.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    for (name, folder) in [
        ("has_rma", "transport/src/rma"),
        ("has_steps", "transport/src/setup/auto"),
        ("has_streams", "rpc/src/stream"),
    ] {
        println!("cargo::rustc-check-cfg=cfg({name})");
        if std::path::Path::new("../..").join(folder).exists() {
            println!("cargo::rustc-cfg={name}");
        }
    }
}
