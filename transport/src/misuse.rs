//! Misuse of buffers that must not compile. Stable rustdoc accepts any compile error in place of
//! the one that is named. So each case also has a correct variant, as close to it as possible,
//! which must compile.

/// Makes a doctest of `$before` and `$misuse`, which must fail with `$code`, and one of `$before`
/// and `$correct`, which must compile.
macro_rules! refused {
    ($($name:ident, $code:literal: $before:literal, $misuse:literal, $correct:literal;)*) => {$(
        #[doc = concat!("```compile_fail,", $code, "\n", refused!(@body $before $misuse), "\n```")]
        #[doc = concat!("```no_run\n", refused!(@body $before $correct), "\n```")]
        mod $name {}
    )*};
    (@body $before:literal $after:literal) => {
        concat!(
            "let mut conn = ringway::Connection::connect(\"shm://demo\").unwrap();\n",
            $before, "\n", $after
        )
    };
}

refused! {
    a_buffer_cannot_be_touched_once_it_is_sent, "E0382":
        "let mut buf = conn.pool().alloc(1).unwrap();",
        "conn.send_buf(buf).unwrap(); buf[0] = 1;",
        "buf[0] = 1; conn.send_buf(buf).unwrap();";
    a_buffer_cannot_be_sent_while_it_is_borrowed, "E0505":
        "let mut buf = conn.pool().alloc(1).unwrap(); let bytes = &mut buf[..];",
        "conn.send_buf(buf).unwrap(); bytes[0] = 1;",
        "bytes[0] = 1; conn.send_buf(buf).unwrap();";
    a_buffer_cannot_be_touched_while_a_message_lands_in_it, "E0382":
        "let buf = conn.pool().alloc(1).unwrap();",
        "conn.land_in(buf).unwrap(); dbg!(buf[0]);",
        "dbg!(buf[0]); conn.land_in(buf).unwrap();";
    a_shared_buffer_cannot_be_written, "E0596":
        "let mut shared = conn.pool().alloc(1).unwrap().freeze();",
        "shared.fill(1);",
        "shared.reclaim().unwrap().fill(1);";
    a_slot_cannot_be_touched_once_it_is_sent, "E0382":
        "let mut slot = conn.reserve(1).unwrap();",
        "slot.send().unwrap(); slot[0] = 1;",
        "slot[0] = 1; slot.send().unwrap();";
    nothing_else_can_be_sent_while_a_slot_is_open, "E0499":
        "let slot = conn.reserve(1).unwrap();",
        "conn.send(b\"next\").unwrap(); slot.send().unwrap();",
        "slot.send().unwrap(); conn.send(b\"next\").unwrap();";
    a_borrowed_message_cannot_outlive_the_next_receive, "E0499":
        "let first = conn.recv_ref().unwrap().unwrap();",
        "conn.recv().unwrap(); dbg!(first);",
        "let first = first.into_owned(); conn.recv().unwrap(); dbg!(first);";
    a_borrowed_message_cannot_outlive_its_connection, "E0505":
        "let message = conn.recv_ref().unwrap().unwrap();",
        "drop(conn); dbg!(message);",
        "dbg!(message); drop(conn);";
    a_received_message_cannot_be_written, "E0596":
        "let mut message = conn.recv().unwrap().unwrap();",
        "message.fill(1);",
        "message.into_buf().unwrap().fill(1);";
    drained_bytes_cannot_leave_the_closure, "E0521":
        "let mut kept = Vec::new();",
        "conn.drain(|bytes| kept.push(bytes)).unwrap();",
        "conn.drain(|bytes| kept.push(bytes.to_vec())).unwrap();";
}
