//! What the command does on any machine: arguments, statuses, generated files and closed pipes.

mod common;

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::process::Command;

use common::*;

/// The subcommands, as `--help` lists them.
fn subcommands() -> Vec<String> {
    let help = text(&ringway(&["--help"]).output().unwrap().stdout);
    let list = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names =
        list.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    let names: Vec<_> = names.map(String::from).collect();
    assert!(names.contains(&"doctor".into()), "{help}");
    names
}

#[test]
fn bad_arguments_end_with_status_2_and_name_the_fault() {
    for (args, words) in [
        (&["doctor", "rdma://host"][..], "port is missing"),
        (&["doctor", "localhost:1"], "must start with"),
        (&["completions", "csh"], "possible values"),
        (&["devics"], "devices"),
        (&[], "Usage"),
    ] {
        let output = ringway(args).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{args:?}");
        assert!(text(&output.stderr).contains(words) && output.stdout.is_empty(), "{output:?}");
    }
}

#[test]
fn an_unknown_device_ends_with_status_3_and_its_name_is_escaped() {
    let output = ringway(&["devices", "no\x1b[2Jsuch"]).output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(text(&output.stderr).contains("such") && !output.stderr.contains(&0x1b), "{output:?}");
}

#[test]
fn completions_and_man_pages_cover_every_command() {
    let folder = Folder::new();
    let pages = folder.path().join("man1");
    assert!(ringway(&["man"]).arg(&pages).status().unwrap().success());
    let scripts =
        ["bash", "zsh", "fish"].map(|shell| ringway(&["completions", shell]).output().unwrap());
    for name in subcommands() {
        let page = fs::read_to_string(pages.join(format!("ringway-{name}.1"))).unwrap();
        assert!(page.contains(".SH SYNOPSIS"), "{page}");
        assert!(scripts.iter().all(|script| text(&script.stdout).contains(&name)), "{name}");
    }
    assert!(text(&ringway(&["man"]).output().unwrap().stdout).contains("Exit status"));
}

#[test]
fn a_closed_pipe_ends_quietly_and_keeps_the_exit_status() {
    for (args, status) in [
        (&["doctor"][..], 0),
        (&["doctor", "--json"], 0),
        (&["doctor", "rdma://127.0.0.1:1"], 3),
        (&["completions", "bash"], 0),
        (&["man"], 0),
    ] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = ringway(args).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), &*text(&output.stderr)), (Some(status), ""), "{args:?}");
    }
}

#[test]
fn a_full_disk_is_a_failure() {
    let output = ringway(&["doctor"]).stdout(File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stderr).contains("No space left"), "{output:?}");
}

#[test]
fn without_the_libraries_the_doctor_names_the_packages_and_what_still_works() {
    // The loader stops at the first file of the right name, even if it is no library.
    let folder = Folder::new();
    File::create(folder.path().join("libibverbs.so.1")).unwrap();
    let run = |args: &[&str]| ringway(args).env("LD_LIBRARY_PATH", folder.path()).output().unwrap();

    let machine = run(&["doctor", "--json"]);
    assert!(machine.status.success());
    assert_contains(
        &finding(&json(&machine), "warn", "libraries")["fix"],
        "apt install libibverbs1",
    );
    assert_contains(&json(&machine)["verdict"], "Ready here: shm://, tcp://.");

    let address = run(&["doctor", "--json", "rdma://127.0.0.1:1"]);
    assert_eq!(address.status.code(), Some(3));
    assert_contains(&finding(&json(&address), "fail", "libraries")["text"], "libibverbs.so.1");

    assert_eq!(json(&run(&["devices", "--json"]))["devices"], serde_json::json!([]));
    assert!(text(&run(&["devices", "-v"]).stderr).contains("DEBUG"));
    assert!(!text(&run(&["devices"]).stderr).contains("DEBUG"));
}

#[test]
fn with_too_few_descriptors_the_doctor_calls_nothing_ready() {
    let script = ["-c", "ulimit -n 12; exec \"$0\" doctor --json", env!("CARGO_BIN_EXE_ringway")];
    let report = json(&Command::new("sh").args(script).output().unwrap());
    assert_contains(&finding(&report, "warn", "descriptors")["fix"], "LimitNOFILE");
    assert_contains(&report["verdict"], "Nothing is ready");
}

#[test]
fn addresses_that_need_no_device_pass_and_no_listener_is_disturbed() {
    let folder = Folder::new();
    let socket = folder.path().join("app.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    for address in
        ["shm://", "shm://name", &format!("shm://{}", socket.display()), "tcp://127.0.0.1:0"]
    {
        let output = ringway(&["doctor", "--json", address]).output().unwrap();
        assert!(output.status.success() && json(&output)["ok"] == true, "{output:?}");
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "the doctor connected");
}

#[test]
fn a_socket_path_that_cannot_work_fails() {
    let folder = Folder::new();
    File::create(folder.path().join("file")).unwrap();
    std::os::unix::fs::symlink("loop", folder.path().join("loop")).unwrap();
    for (path, words) in
        [("file", "not a socket"), ("absent/app.sock", "missing"), ("loop", "symbolic links")]
    {
        let address = format!("shm://{}/{path}", folder.path().display());
        let output = ringway(&["doctor", "--json", &address]).output().unwrap();
        assert_eq!(output.status.code(), Some(3));
        assert_contains(&finding(&json(&output), "fail", "socket file")["text"], words);
    }
}

#[test]
fn a_limit_on_file_size_warns_about_shared_memory_and_a_tiny_one_fails() {
    // Bash counts in KiB.
    let doctor = |limit: u32, address: &str| {
        let script = format!("ulimit -Sf {limit}; exec \"$0\" doctor --json {address}");
        Command::new("bash").args(["-ec", &script, BINARY]).output().unwrap()
    };
    for (limit, shown, level, status) in [(1024, "1 MiB", "warn", 0), (128, "128 KiB", "fail", 3)] {
        let output = doctor(limit, "shm://");
        assert_eq!(output.status.code(), Some(status));
        let report = json(&output);
        assert_contains(&finding(&report, level, "file size")["text"], shown);
        assert_contains(&finding(&report, level, "file size")["fix"], "ulimit -f");
    }
    assert!(doctor(128, "tcp://127.0.0.1:0").status.success());
    assert_contains(&json(&doctor(128, ""))["verdict"], "fixes above: shm://");
}

#[test]
fn a_low_descriptor_limit_warns_and_a_tiny_one_fails() {
    for (limit, level, status) in [(200, "warn", 0), (10, "fail", 3)] {
        let script = format!("ulimit -Sn {limit}; exec \"$0\" doctor --json shm://");
        let output = Command::new("sh").args(["-ec", &script, BINARY]).output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert_contains(&finding(&json(&output), level, "descriptors")["text"], &limit.to_string());
    }
}

#[test]
fn the_doctor_warns_of_a_kernel_that_cannot_seal_memory_against_writes() {
    let doctor = || json(&ringway(&["doctor", "--json", "shm://"]).output().unwrap());
    finding(&doctor(), "ok", "shared memory");
    for errno in [libc::EINVAL, 0] {
        // The filter stays with the thread, and with the command that it starts.
        let filtered = move || ringway_tests::seccomp::disable_write_seal(errno).then(doctor);
        let Some(report) = std::thread::spawn(filtered).join().unwrap() else {
            return ringway_tests::not_run("the kernel has no seccomp filters");
        };
        assert_contains(&finding(&report, "warn", "shared memory")["text"], "Config::untrusted");
        assert_eq!(report["ok"], true);
    }
}
