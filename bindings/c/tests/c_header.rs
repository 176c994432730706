//! The header that is checked in is the one that the sources give.

use std::path::Path;

fn generate(folder: &Path) -> String {
    let mut config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    config.after_includes.get_or_insert_default().push_str(&format!(
        "\n#define RINGWAY_VERSION_MAJOR {}\n#define RINGWAY_VERSION_MINOR {}\n#define RINGWAY_VERSION_PATCH {}",
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ));
    let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    String::from_utf8(header).unwrap()
}

#[test]
fn the_header_is_up_to_date() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let path = folder.join("include/ringway.h");
    let generated = generate(folder);
    if std::env::var_os("RINGWAY_BLESS").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(&path).unwrap() == generated,
        "{} is out of date; run: scripts/checks/c --bless",
        path.display()
    );
}
