//! Sets a `cfg` for each capability that the tree has which this crate has been copied into.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    for (name, folder) in [("has_rma", "rma"), ("has_steps", "setup/auto")] {
        println!("cargo::rustc-check-cfg=cfg({name})");
        if std::path::Path::new("../../transport/src").join(folder).exists() {
            println!("cargo::rustc-cfg={name}");
        }
    }
}
