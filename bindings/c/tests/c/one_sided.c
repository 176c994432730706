/* Regions, grants, transfers and notices. tests/languages has the transfers of scattered pages. */
#include "tests.h"

enum { PAGE = 4096 };

typedef struct {
    ringway_endpoint *owner, *peer;
} endpoints;

static endpoints new_endpoints(void) {
    pair ends = new_pair(NULL);
    endpoints both;
    OK(ringway_endpoint_new(&ends.a, &both.owner));
    OK(ringway_endpoint_new(&ends.b, &both.peer));
    CHECK(ends.a == NULL && ends.b == NULL);
    return both;
}

static ringway_layout *one_range(size_t offset, size_t len) {
    ringway_range range = {offset, len};
    ringway_layout *layout;
    OK(ringway_layout_ranges(&range, 1, &layout));
    return layout;
}

TEST(a_guard_holds_its_bytes_and_its_region) {
    ringway_region *region;
    ringway_guard *first, *second, *refused;
    char copy[4];
    OK(ringway_region_new(2 * PAGE, &region));
    CHECK(ringway_region_len(region) == 2 * PAGE);
    OK(ringway_region_write_at(region, PAGE, "data", 4));
    OK(ringway_region_lock_shared(region, PAGE, PAGE, &first));
    OK(ringway_region_lock_shared(region, PAGE, 4, &second));
    CHECK(ringway_guard_data(first) == (char *)ringway_region_data(region) + PAGE);
    GIVES(ringway_region_lock(region, 0, PAGE + 1, &refused), RINGWAY_IN_USE);
    GIVES(ringway_region_write_at(region, PAGE, "x", 1), RINGWAY_IN_USE);
    GIVES(ringway_region_lock(region, 0, 2 * PAGE + 1, &refused), RINGWAY_INVALID_INPUT);
    GIVES(ringway_region_lock(region, 2, SIZE_MAX, &refused), RINGWAY_INVALID_INPUT);
    OK(ringway_region_read_at(region, PAGE, copy, 4));
    ringway_guard_free(first);
    ringway_region_free(region);
    CHECK(memcmp(copy, "data", 4) == 0 && memcmp(ringway_guard_data(second), "data", 4) == 0);
    ringway_guard_free(second);
}

TEST(a_layout_lists_its_ranges) {
    static const size_t pages[] = {9, 2};
    ringway_range ranges[2] = {{SIZE_MAX, 2}, {7, 7}};
    ringway_layout *layout;
    size_t count;
    GIVES(ringway_layout_ranges(ranges, 1, &layout), RINGWAY_INVALID_INPUT);
    GIVES(ringway_layout_pages(PAGE, NULL, 1, &layout), RINGWAY_INVALID_INPUT);
    OK(ringway_layout_pages(PAGE, pages, 2, &layout));
    OK(ringway_layout_copy_ranges(layout, NULL, 0, &count));
    CHECK(count == 2 && ringway_layout_len(layout) == 2 * PAGE);
    OK(ringway_layout_copy_ranges(layout, ranges, 1, &count));
    CHECK(ranges[0].offset == 9 * PAGE && ranges[0].len == PAGE && ranges[1].len == 7);
    ringway_layout_free(layout);
}

TEST(a_grant_of_registered_memory_keeps_to_its_rights_until_it_is_revoked) {
    endpoints both = new_endpoints();
    ringway_layout *granted = one_range(PAGE, PAGE), *start = one_range(0, PAGE);
    char *theirs = malloc(2 * PAGE), *mine = calloc(1, PAGE);
    int source_releases = 0, destination_releases = 0;
    ringway_region *source, *destination;
    ringway_grant *grant;
    ringway_remote *remote;
    ringway_transfer *transfer;
    fill_pattern(theirs, 0, 2 * PAGE);
    OK(ringway_region_register_read_only(theirs, 2 * PAGE, count_release, &source_releases, &source));
    OK(ringway_region_register(mine, PAGE, count_release, &destination_releases, &destination));
    GIVES(ringway_endpoint_remote(both.peer, "kv", RINGWAY_NO_WAIT, &remote), RINGWAY_WOULD_BLOCK);
    GIVES(ringway_endpoint_remote(both.peer, "kv", SHORT, &remote), RINGWAY_TIMED_OUT);
    FAILS(ringway_endpoint_grant(both.owner, "kv", source, granted, 3, &grant), RINGWAY_INVALID_INPUT,
          "ringway_access");
    GIVES(ringway_endpoint_grant(both.owner, "kv", source, granted, RINGWAY_ACCESS_READ_WRITE, &grant),
          RINGWAY_PERMISSION_DENIED);
    OK(ringway_endpoint_grant(both.owner, "kv", source, granted, RINGWAY_ACCESS_READ, &grant));
    /* The grant keeps the memory. */
    ringway_region_free(source);

    OK(ringway_endpoint_remote(both.peer, "kv", LONG, &remote));
    const ringway_layout *there = ringway_remote_layout(remote);
    CHECK(ringway_remote_access(remote) == RINGWAY_ACCESS_READ);
    GIVES(ringway_endpoint_write(both.peer, remote, there, destination, start, LONG, &transfer),
          RINGWAY_PERMISSION_DENIED);
    GIVES(ringway_endpoint_read(both.peer, remote, start, destination, start, LONG, &transfer),
          RINGWAY_INVALID_INPUT);
    OK(ringway_endpoint_read(both.peer, remote, there, destination, start, RINGWAY_NO_WAIT, &transfer));
    OK(ringway_transfer_wait(transfer, LONG));
    OK(ringway_transfer_wait(transfer, RINGWAY_NO_WAIT));
    ringway_transfer_free(transfer);
    ringway_region_free(destination);
    wait_released(&destination_releases);
    CHECK(is_pattern(mine, PAGE, PAGE) && source_releases == 0);

    OK(ringway_grant_revoke(grant, LONG));
    OK(ringway_grant_revoke(grant, RINGWAY_NO_WAIT));
    ringway_grant_free(grant);
    ringway_remote_free(remote);
    OK(ringway_endpoint_close(&both.peer, LONG));
    ringway_endpoint_free(both.owner);
    wait_released(&source_releases);
    ringway_layout_free(granted);
    ringway_layout_free(start);
    free(theirs);
    free(mine);
}

TEST(a_notice_wakes_the_descriptor_and_an_abort_ends_the_endpoint) {
    endpoints both = new_endpoints();
    ringway_message *notice;
    ringway_interest ready;
    int fd;
    CHECK(strncmp(ringway_info_peer_addr(ringway_endpoint_info(both.peer)), address, 6) == 0);
    GIVES(ringway_endpoint_recv_notice(both.peer, SHORT, &notice), RINGWAY_TIMED_OUT);
    GIVES(ringway_endpoint_recv_notice(both.peer, RINGWAY_NO_WAIT, &notice), RINGWAY_WOULD_BLOCK);
    OK(ringway_endpoint_descriptor(both.peer, &fd));
    OK(ringway_endpoint_arm(both.peer, RINGWAY_INTEREST_READABLE, &ready));
    CHECK(ready == 0 && !is_readable(fd, 0));
    OK(ringway_endpoint_notify(both.owner, "done", 4, LONG));
    wait_readable(fd);
    OK(ringway_endpoint_recv_notice(both.peer, RINGWAY_NO_WAIT, &notice));
    CHECK(equals(ringway_message_payload(notice), "done"));
    ringway_message_free(notice);
    OK(ringway_endpoint_abort(&both.owner));
    CHECK(both.owner == NULL);
    GIVES(ringway_endpoint_recv_notice(both.peer, LONG, &notice), RINGWAY_PEER_LOST);
    ringway_endpoint_free(both.peer);
}

TEST(a_connection_that_cannot_become_an_endpoint_goes_on_working) {
    ringway_config *config = new_config();
    ringway_endpoint *endpoint;
    OK(ringway_config_max_message_size(config, 2));
    pair ends = new_pair(config);
    FAILS(ringway_endpoint_new(&ends.a, &endpoint), RINGWAY_INVALID_INPUT, "max_message_size");
    send_text(ends.a, "ok");
    expect_text(ends.b, "ok");
    free_pair(ends);
    ringway_config_free(config);
}
