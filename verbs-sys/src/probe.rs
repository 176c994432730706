//! Checks every declaration against the installed headers, by compiling and running a C program.

use std::io::Write;
use std::process::{Command, Output, Stdio};

const HEADERS: &str = "#include <stddef.h>\n#include <stdio.h>\n\
    #include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n";

/// C expressions, each with the value that the Rust declarations imply.
#[derive(Default)]
pub(crate) struct AbiChecks(Vec<(String, i64)>);

impl AbiChecks {
    pub(crate) fn value(&mut self, expression: &str, value: i64) {
        self.0.push((expression.to_owned(), value));
    }

    pub(crate) fn layout(&mut self, c: &str, size: usize, align: usize) {
        // Newer headers append fields to this struct, but the exported `ibv_query_port` never
        // writes beyond `flags`.
        if c == "struct ibv_port_attr" {
            self.value(&format!("sizeof({c}) >= {size}"), 1);
        } else {
            self.value(&format!("sizeof({c})"), size as i64);
        }
        self.value(&format!("_Alignof({c})"), align as i64);
    }

    pub(crate) fn field(&mut self, c: &str, field: &str, offset: usize, size: usize) {
        self.value(&format!("offsetof({c}, {field})"), offset as i64);
        self.value(&format!("sizeof((({c} *)0)->{field})"), size as i64);
    }

    pub(crate) fn function(&mut self, name: &str, arguments: &[&str], result: &str) {
        let arguments: Vec<_> = arguments.iter().map(|rust| c_type(rust)).collect();
        let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
        let signature = format!("{} ({arguments})", c_type(result));
        self.value(&format!("__builtin_types_compatible_p(typeof({name}), {signature})"), 1);
    }
}

/// The C spelling of a Rust type in a function's signature.
fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(target));
    }
    if let Some(target) = rust.strip_prefix("*const ") {
        return format!("const {} *", c_type(target));
    }
    match rust {
        "" | "c_void" => "void",
        "c_char" => "char",
        "c_int" => "int",
        "c_uint" | "u32" => "unsigned",
        "u8" => "uint8_t",
        "u64" => "uint64_t",
        "__be64" => "__be64",
        "usize" => "size_t",
        "ibv_gid" => "union ibv_gid",
        "ibv_port_attr" => "struct _compat_ibv_port_attr",
        other => return format!("struct {other}"),
    }
    .to_owned()
}

fn run_cc(source: &str, arguments: &[&str]) -> std::io::Result<Output> {
    let mut child = Command::new("cc")
        .args(["-std=gnu11", "-xc", "-"])
        .args(arguments)
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    child.stdin.take().expect("piped above").write_all(source.as_bytes())?;
    child.wait_with_output()
}

/// Whether the headers can be compiled here. If not, reports that `test` was not run, or fails
/// under CI.
fn has_headers(test: &str) -> bool {
    if run_cc(HEADERS, &["-fsyntax-only"]).is_ok_and(|output| output.status.success()) {
        return true;
    }
    let why = format!("{test} needs cc, libibverbs-dev and librdmacm-dev");
    assert!(std::env::var_os("CI").is_none(), "{why}");
    // Written directly, since the test harness hides `eprintln!` of a test that passes.
    writeln!(std::io::stderr(), "\nNOT RUN: {why}").unwrap();
    false
}

#[test]
fn every_layout_constant_and_signature_matches_the_c_headers() {
    if !has_headers("the comparison with the C headers") {
        return;
    }
    let mut checks = AbiChecks::default();
    crate::cm::add_checks(&mut checks);
    crate::constants::add_checks(&mut checks);
    crate::device::add_checks(&mut checks);
    crate::queue::add_checks(&mut checks);
    crate::table::add_checks(&mut checks);

    let prints: String =
        checks.0.iter().map(|(c, _)| format!("printf(\"%lld\\n\", (long long)({c}));\n")).collect();
    let program = std::env::temp_dir().join(format!("ringway-probe-{}", std::process::id()));
    let source = format!("{HEADERS}int main(void) {{\n{prints}}}\n");
    let built = run_cc(&source, &["-o", program.to_str().unwrap()]).unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let ran = Command::new(&program).output();
    std::fs::remove_file(&program).unwrap();

    let answers = String::from_utf8(ran.unwrap().stdout).unwrap();
    assert_eq!(answers.lines().count(), checks.0.len());
    let wrong: Vec<_> = (checks.0.iter().zip(answers.lines()))
        .filter(|((_, rust), c)| rust.to_string() != *c)
        .map(|((expression, rust), c)| format!("{expression} is {c} in C, {rust} in Rust"))
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn the_installed_libraries_load_and_answer() {
    if !has_headers("loading the libraries") {
        return;
    }
    let api = crate::api().unwrap();
    // SAFETY: the function returns a static string for any status.
    let text = unsafe { std::ffi::CStr::from_ptr((api.ibv_wc_status_str)(crate::IBV_WC_SUCCESS)) };
    assert_eq!(text, c"success");
    assert!(api._ibv_query_gid_ex.is_some());
}
