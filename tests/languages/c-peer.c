/* The peer in C. tests/languages/pairs describes its roles, and benches/c-round-trip the role
 * `timer`. */
#define _POSIX_C_SOURCE 200809L
#include <time.h>

#include "check.h"

enum { PAGE = 4096, PAGES = 64, WRITTEN_SEED = 100 };
static const size_t SIZES[] = {0, 1, 64, 4096, 32768, 32769, 100000, 1048576, 3145733};
static const size_t READ_PAGES[] = {9, 2, 30, 63, 0};
static const size_t WRITTEN_PAGES[] = {5, 40, 17};

static ringway_connection *accept_one(const char *address) {
    ringway_listener *listener;
    ringway_connection *connection;
    OK(ringway_listener_bind(address, NULL, &listener));
    CHECK(puts(ringway_listener_local_addr(listener)) >= 0 && fflush(stdout) == 0);
    OK(ringway_listener_accept(listener, RINGWAY_FOREVER, &connection));
    ringway_listener_free(listener);
    return connection;
}

static ringway_connection *connect_to(const char *address) {
    ringway_connection *connection;
    OK(ringway_connection_connect(address, NULL, &connection));
    return connection;
}

static void echo_server(const char *address) {
    ringway_connection *connection = accept_one(address);
    ringway_bytes message;
    ringway_result result;
    while (!(result = ringway_connection_recv_ref(connection, RINGWAY_FOREVER, &message, NULL))) {
        OK(ringway_connection_send(connection, message.data, message.len, RINGWAY_FOREVER));
    }
    GIVES(result, RINGWAY_FINISHED);
    OK(ringway_connection_close(&connection, RINGWAY_FOREVER));
}

static void echo_by_copy(ringway_connection *connection, size_t seed, size_t size) {
    void *data = malloc(size);
    ringway_bytes echo;
    fill_pattern(data, seed, size);
    OK(ringway_connection_send(connection, data, size, RINGWAY_FOREVER));
    free(data);
    OK(ringway_connection_recv_ref(connection, RINGWAY_FOREVER, &echo, NULL));
    CHECK(echo.len == size && is_pattern(echo.data, seed, size));
}

static void echo_from_pool(ringway_connection *connection, size_t seed, size_t size) {
    ringway_pool *pool;
    ringway_buf *buf;
    ringway_message *message;
    OK(ringway_connection_pool(connection, &pool));
    OK(ringway_pool_alloc(pool, size, RINGWAY_FOREVER, &buf));
    ringway_pool_free(pool);
    fill_pattern(ringway_buf_data(buf), seed, size);
    OK(ringway_connection_send_buf(connection, &buf, RINGWAY_FOREVER));
    OK(ringway_connection_recv(connection, RINGWAY_FOREVER, &message));
    ringway_bytes echo = ringway_message_payload(message);
    CHECK(echo.len == size && is_pattern(echo.data, seed, size));
    ringway_message_free(message);
}

static void echo_client(const char *address) {
    ringway_connection *connection = connect_to(address);
    ringway_bytes extra;
    for (size_t k = 0; k < COUNT(SIZES); k++) {
        echo_by_copy(connection, 2 * k, SIZES[k]);
        echo_from_pool(connection, 2 * k + 1, SIZES[k]);
    }
    OK(ringway_connection_finish(connection));
    GIVES(ringway_connection_recv_ref(connection, RINGWAY_FOREVER, &extra, NULL), RINGWAY_FINISHED);
    OK(ringway_connection_close(&connection, RINGWAY_FOREVER));
}

static ringway_endpoint *into_endpoint(ringway_connection *connection) {
    ringway_endpoint *endpoint;
    OK(ringway_endpoint_new(&connection, &endpoint));
    return endpoint;
}

static ringway_layout *first_pages(size_t count) {
    ringway_range range = {0, count * PAGE};
    ringway_layout *layout;
    OK(ringway_layout_ranges(&range, 1, &layout));
    return layout;
}

static void write_page(const ringway_region *region, size_t index, size_t seed) {
    char page[PAGE];
    fill_pattern(page, seed, PAGE);
    OK(ringway_region_write_at(region, index * PAGE, page, PAGE));
}

static void check_page(const ringway_region *region, size_t index, size_t seed) {
    ringway_guard *guard;
    OK(ringway_region_lock(region, index * PAGE, PAGE, &guard));
    CHECK(is_pattern(ringway_guard_data(guard), seed, PAGE));
    ringway_guard_free(guard);
}

static void send_notice(const ringway_endpoint *endpoint, const char *text) {
    OK(ringway_endpoint_notify(endpoint, text, strlen(text), RINGWAY_FOREVER));
}

static void expect_notice(const ringway_endpoint *endpoint, const char *text) {
    ringway_message *notice;
    OK(ringway_endpoint_recv_notice(endpoint, RINGWAY_FOREVER, &notice));
    CHECK(equals(ringway_message_payload(notice), text));
    ringway_message_free(notice);
}

static size_t final_seed(size_t page) {
    for (size_t i = 0; i < COUNT(WRITTEN_PAGES); i++) {
        if (WRITTEN_PAGES[i] == page) {
            return WRITTEN_SEED + page;
        }
    }
    return page;
}

static void owner(const char *address) {
    ringway_endpoint *endpoint = into_endpoint(accept_one(address));
    ringway_layout *all = first_pages(PAGES);
    ringway_region *region;
    ringway_grant *grant;
    ringway_message *extra;
    OK(ringway_region_new(PAGES * PAGE, &region));
    for (size_t page = 0; page < PAGES; page++) {
        write_page(region, page, page);
    }
    OK(ringway_endpoint_grant(endpoint, "pages", region, all, RINGWAY_ACCESS_READ_WRITE, &grant));
    expect_notice(endpoint, "written");
    OK(ringway_grant_revoke(grant, RINGWAY_FOREVER));
    for (size_t page = 0; page < PAGES; page++) {
        check_page(region, page, final_seed(page));
    }
    send_notice(endpoint, "checked");
    GIVES(ringway_endpoint_recv_notice(endpoint, RINGWAY_FOREVER, &extra), RINGWAY_FINISHED);
    OK(ringway_endpoint_close(&endpoint, RINGWAY_FOREVER));
    ringway_grant_free(grant);
    ringway_layout_free(all);
    ringway_region_free(region);
}

typedef ringway_result start_fn(const ringway_endpoint *, const ringway_remote *,
                                const ringway_layout *, const ringway_region *,
                                const ringway_layout *, ringway_duration, ringway_transfer **);

/* Transfers between these pages of the peer and the first pages of `region`. */
static void transfer_pages(start_fn *start, const ringway_endpoint *endpoint,
                           const ringway_region *region, const size_t *pages, size_t count) {
    ringway_layout *here = first_pages(count), *there;
    ringway_remote *remote;
    ringway_transfer *transfer;
    OK(ringway_layout_pages(PAGE, pages, count, &there));
    OK(ringway_endpoint_remote(endpoint, "pages", RINGWAY_FOREVER, &remote));
    OK(start(endpoint, remote, there, region, here, RINGWAY_FOREVER, &transfer));
    OK(ringway_transfer_wait(transfer, RINGWAY_FOREVER));
    ringway_transfer_free(transfer);
    ringway_remote_free(remote);
    ringway_layout_free(there);
    ringway_layout_free(here);
}

static void initiator(const char *address) {
    ringway_endpoint *endpoint = into_endpoint(connect_to(address));
    ringway_region *region;
    OK(ringway_region_new(COUNT(READ_PAGES) * PAGE, &region));
    transfer_pages(ringway_endpoint_read, endpoint, region, READ_PAGES, COUNT(READ_PAGES));
    for (size_t i = 0; i < COUNT(READ_PAGES); i++) {
        check_page(region, i, READ_PAGES[i]);
    }
    for (size_t i = 0; i < COUNT(WRITTEN_PAGES); i++) {
        write_page(region, i, WRITTEN_SEED + WRITTEN_PAGES[i]);
    }
    transfer_pages(ringway_endpoint_write, endpoint, region, WRITTEN_PAGES, COUNT(WRITTEN_PAGES));
    send_notice(endpoint, "written");
    expect_notice(endpoint, "checked");
    OK(ringway_endpoint_close(&endpoint, RINGWAY_FOREVER));
    ringway_region_free(region);
}

static void round_trips(ringway_connection *connection, uint64_t count) {
    char message[64] = {0};
    ringway_bytes echo;
    for (uint64_t number = 0; number < count; number++) {
        memcpy(message, &number, sizeof number);
        OK(ringway_connection_send(connection, message, sizeof message, RINGWAY_FOREVER));
        OK(ringway_connection_recv_ref(connection, RINGWAY_FOREVER, &echo, NULL));
        CHECK(echo.len == sizeof message && memcmp(echo.data, message, sizeof message) == 0);
    }
}

static double nanoseconds(void) {
    struct timespec now;
    CHECK(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static void timer(const char *address, uint64_t count) {
    ringway_connection *connection = connect_to(address);
    round_trips(connection, count / 10);
    double start = nanoseconds();
    round_trips(connection, count);
    printf("%.1f\n", (nanoseconds() - start) / (double)count);
    OK(ringway_connection_close(&connection, RINGWAY_FOREVER));
}

int main(int argc, char **argv) {
    if (argc == 3 && strcmp(argv[1], "echo-server") == 0) {
        echo_server(argv[2]);
    } else if (argc == 3 && strcmp(argv[1], "echo-client") == 0) {
        echo_client(argv[2]);
    } else if (argc == 3 && strcmp(argv[1], "owner") == 0) {
        owner(argv[2]);
    } else if (argc == 3 && strcmp(argv[1], "initiator") == 0) {
        initiator(argv[2]);
    } else if (argc == 4 && strcmp(argv[1], "timer") == 0) {
        timer(argv[2], strtoull(argv[3], NULL, 10));
    } else {
        fprintf(stderr, "usage: c-peer ROLE ADDRESS; see tests/languages/pairs\n");
        return 2;
    }
    return 0;
}
