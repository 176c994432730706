//! Keys, bounds, lifetimes, and when bytes land.

use std::ptr::null_mut;

use super::*;

/// Posts one request of 8 bytes that `corrupt` has changed. Returns its status and the broken rules.
fn attempt(
    opcode: u32,
    access: i32,
    corrupt: fn(&mut [End; 2], &mut ibv_sge, &mut ibv_send_wr_rdma),
) -> (u32, Vec<Rule>) {
    let fabric = manual_fabric(0);
    let settings = Settings { access, ..USUAL };
    let mut ends: [End; 2] = pair(fabric.card(0).ipv4(), settings, settings).into();
    let mut local = ends[0].local(0, 8);
    let mut remote = ends[1].remote(0);
    corrupt(&mut ends, &mut local, &mut remote);
    let sg_list = if local.length == 0 { &[][..] } else { &[local] };
    ends[0].post(1, opcode, sg_list, remote);
    fabric.settle();
    (ends[0].completion().status, broken_rules(&fabric))
}

#[test]
fn local_keys_bounds_and_rights_are_checked() {
    let write = |corrupt| attempt(IBV_WR_RDMA_WRITE, ALL_ACCESS, corrupt);
    let failed = |rule| (IBV_WC_LOC_PROT_ERR, vec![rule]);
    assert_eq!(write(|_, _, _| {}), (IBV_WC_SUCCESS, vec![]));
    assert_eq!(write(|ends, local, _| local.lkey = ends[0].remote(0).rkey), failed(Rule::BadKey));
    assert_eq!(write(|ends, local, _| *local = ends[1].local(0, 8)), failed(Rule::BadKey));
    assert_eq!(write(|_, local, _| local.addr -= 1), failed(Rule::OutOfBounds));
    assert_eq!(write(|ends, _, _| ends[0].deregister()), failed(Rule::AccessAfterDeregistration));
    assert_eq!(
        attempt(IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ, |_, _, _| {}),
        failed(Rule::AccessDenied)
    );
}

#[test]
fn remote_keys_bounds_and_rights_are_checked() {
    let failed = |rule| (IBV_WC_REM_ACCESS_ERR, vec![rule]);
    for opcode in [IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ] {
        let post = |corrupt| attempt(opcode, ALL_ACCESS, corrupt);
        assert_eq!(
            post(|ends, _, remote| remote.rkey = ends[1].local(0, 0).lkey),
            failed(Rule::BadKey)
        );
        assert_eq!(post(|ends, _, remote| *remote = ends[0].remote(0)), failed(Rule::BadKey));
        assert_eq!(
            post(|_, _, remote| remote.remote_addr = u64::MAX - 3),
            failed(Rule::OutOfBounds)
        );
        assert_eq!(
            post(|ends, _, _| ends[1].deregister()),
            failed(Rule::AccessAfterDeregistration)
        );
        assert_eq!(
            attempt(opcode, IBV_ACCESS_LOCAL_WRITE, |_, _, _| {}),
            failed(Rule::AccessDenied)
        );
        assert_eq!(
            post(|_, local, remote| (*local, *remote) = (ibv_sge::default(), NOWHERE)),
            (IBV_WC_SUCCESS, vec![])
        );
    }
}

#[test]
fn a_region_must_outlive_the_requests_that_name_it() {
    let fabric = manual_fabric(0);
    let (mut client, mut server) = connected(&fabric);
    server.receive(1, &[server.local(0, 8)]);
    client.post(2, IBV_WR_SEND, &[client.local(0, 8)], NOWHERE);
    client.deregister();
    server.deregister();
    assert_eq!(broken_rules(&fabric), [Rule::AccessAfterDeregistration; 2]);
    fabric.settle();
    client.expect(2, IBV_WC_LOC_PROT_ERR);
}

#[test]
fn memory_must_be_mapped_for_as_long_as_it_is_registered() {
    let fabric = manual_fabric(0);
    let (client, _server) = connected(&fabric);
    // Far from where the kernel puts mappings, so that no other test fills the hole.
    let place = 0x10_0000_0000usize as _;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let page = c!(libc::mmap(place, 4096, libc::PROT_READ, flags, -1, 0));
    let mr = non_null(verb!(ibv_reg_mr(client.pd, page, 4096, 0))).unwrap();
    assert_eq!(c!(libc::munmap(page, 4096)), 0);
    assert_eq!(verb!(ibv_dereg_mr(mr)), 0);
    assert_eq!(broken_rules(&fabric), [Rule::UnmappedWhileRegistered]);
    assert_eq!(non_null(verb!(ibv_reg_mr(client.pd, page, 4096, 0))), Err(libc::EFAULT));
}

#[test]
fn a_buffer_is_busy_until_a_completion_that_covers_it_is_polled() {
    // The buffer is changed at one of three stages: after the post, after the completion, or after
    // the poll.
    for (stage, expected) in
        [&[Rule::BufferChanged][..], &[Rule::BufferChanged], &[]].into_iter().enumerate()
    {
        let fabric = manual_fabric(0);
        let (client, server) = connected(&fabric);
        let reach = |now| {
            if now == stage {
                client.fill(98, b"x");
            }
        };
        client.try_post(1, (IBV_WR_RDMA_WRITE, 0), &[client.local(0, 99)], server.remote(0));
        client.probe(2, IBV_SEND_SIGNALED);
        reach(0);
        fabric.settle();
        reach(1);
        client.expect(2, IBV_WC_SUCCESS);
        reach(2);
        assert_eq!(broken_rules(&fabric), expected);
    }
}

/// What the server's memory holds after each step of one write.
fn memory_after_each_step(seed: u64) -> Vec<Vec<u8>> {
    let fabric = manual_fabric(seed);
    let (client, server) = connected(&fabric);
    client.fill(0, &pattern(500));
    server.receive(1, &[]);
    client.post(1, IBV_WR_RDMA_WRITE_WITH_IMM, &[client.local(0, 500)], server.remote(0));
    let mut views = Vec::new();
    while server.poll().is_none() {
        fabric.step();
        views.push(server.bytes(0, 500));
    }
    views
}

#[test]
fn the_last_byte_can_land_first_and_the_seed_decides() {
    let runs: Vec<_> = (0..40).map(memory_after_each_step).collect();
    assert!(runs.iter().all(|views| views.last() == Some(&pattern(500))));
    assert!(runs.iter().flatten().any(|view| view[499] != 0 && view[0] == 0));
    assert!(runs == (0..40).map(memory_after_each_step).collect::<Vec<_>>());
}

#[test]
fn a_write_can_overtake_a_read_unless_it_is_fenced() {
    let overtakes = |flags, seed| {
        let fabric = manual_fabric(seed);
        let (client, server) = connected(&fabric);
        client.fill(0, &pattern(100));
        client.post(1, IBV_WR_RDMA_READ, &[client.local(100, 100)], server.remote(0));
        client.try_post(2, (IBV_WR_RDMA_WRITE, flags), &[client.local(0, 100)], server.remote(0));
        while client.poll().is_none() {
            fabric.step();
        }
        client.bytes(100, 100) != [0; 100]
    };
    assert!((0..100).any(|seed| overtakes(0, seed)));
    assert!(!(0..100).any(|seed| overtakes(IBV_SEND_FENCE, seed)));
}

#[test]
fn locked_memory_is_charged_in_pages_for_regions_and_queues() {
    let fabric = manual_fabric(0);
    let (client, _server) = connected(&fabric);
    let card = fabric.card(1);
    let page = c!(libc::sysconf(libc::_SC_PAGESIZE)) as usize;
    let register = || non_null(verb!(ibv_reg_mr(client.pd, client.local(0, 0).addr as _, 1, 0)));
    let before = card.pinned_bytes();
    card.limit_locked_memory(before + page);
    let mr = register().unwrap();
    assert_eq!(card.pinned_bytes(), before + page);
    assert_eq!(register(), Err(libc::ENOMEM));
    let cq = verb!(ibv_create_cq(client.id.context(), 1, null_mut(), null_mut(), 0));
    assert_eq!(non_null(cq), Err(libc::ENOMEM));
    verb!(ibv_dereg_mr(mr));
    card.limit_locked_memory(0);
    assert_eq!(register(), Err(libc::EPERM));
}

#[test]
fn a_stale_pointer_is_a_violation_and_not_a_crash() {
    let fabric = manual_fabric(0);
    let (client, _server) = connected(&fabric);
    let mr = client.mr;
    let cq = client.cq;
    drop(client);
    assert_eq!(verb!(ibv_dereg_mr(mr)), libc::EINVAL);
    assert!(c!(ibv_poll_cq(cq, 1, &mut ibv_wc::default())) < 0);
    assert_eq!(broken_rules(&fabric), [Rule::UseAfterDestroy; 2]);
}
