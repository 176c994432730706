/* Pools and their buffers. */
#include "tests.h"

static ringway_buf *alloc_pattern(const ringway_connection *connection, size_t seed) {
    ringway_pool *pool;
    ringway_buf *buf;
    OK(ringway_connection_pool(connection, &pool));
    OK(ringway_pool_alloc(pool, LARGE, LONG, &buf));
    /* The buffer keeps its pool. */
    ringway_pool_free(pool);
    fill_pattern(ringway_buf_data(buf), seed, LARGE);
    return buf;
}

static uint64_t pool_stat(const ringway_pool *pool, ringway_pool_counter stat) {
    uint64_t value;
    OK(ringway_pool_stat(pool, stat, &value));
    return value;
}

TEST(a_buffer_stays_with_the_caller_unless_it_is_sent) {
    pair ends = new_pair(NULL);
    ringway_buf *buf = alloc_pattern(ends.a, 1), *before = buf;
    ringway_message *message;
    GIVES(ringway_connection_send_buf(ends.b, &buf, LONG), RINGWAY_FOREIGN_BUFFER);
    GIVES(ringway_connection_send_buf(NULL, &buf, LONG), RINGWAY_INVALID_INPUT);
    GIVES(ringway_buf_freeze(&buf, NULL), RINGWAY_INVALID_INPUT);
    FAILS(ringway_buf_set_len(buf, ringway_buf_capacity(buf) + 1), RINGWAY_INVALID_INPUT, "fit");
    CHECK(buf == before && ringway_buf_len(buf) == LARGE);

    OK(ringway_buf_set_len(buf, LARGE - 1));
    OK(ringway_connection_send_buf(ends.a, &buf, RINGWAY_NO_WAIT));
    CHECK(buf == NULL && stat_of(ends.a, RINGWAY_STAT_COPIES) == 0);
    OK(ringway_connection_recv(ends.b, LONG, &message));
    /* The message outlives its connection. */
    free_pair(ends);
    ringway_bytes payload = ringway_message_payload(message);
    CHECK(payload.len == LARGE - 1 && is_pattern(payload.data, 1, payload.len));
    ringway_message_free(message);
}

TEST(a_pool_keeps_to_its_limit_and_gives_memory_back) {
    ringway_pool *pool;
    ringway_buf *all, *more;
    OK(ringway_pool_new(LARGE, &pool));
    OK(ringway_pool_set_idle_timeout(pool, RINGWAY_FOREVER));
    OK(ringway_pool_set_huge_pages(pool, false));
    CHECK(ringway_pool_limit(pool) == LARGE);
    OK(ringway_pool_alloc(pool, LARGE, RINGWAY_NO_WAIT, &all));
    GIVES(ringway_pool_alloc(pool, 1, RINGWAY_FOREVER, &more), RINGWAY_POOL_EXHAUSTED);
    GIVES(ringway_pool_alloc(pool, SIZE_MAX, RINGWAY_NO_WAIT, &more), RINGWAY_POOL_EXHAUSTED);
    CHECK(more == NULL && pool_stat(pool, RINGWAY_POOL_STAT_USED_BYTES) == LARGE);
    ringway_buf_free(all);
    CHECK(pool_stat(pool, RINGWAY_POOL_STAT_RESERVED_BYTES) == LARGE);
    OK(ringway_pool_trim(pool));
    CHECK(pool_stat(pool, RINGWAY_POOL_STAT_RESERVED_BYTES) == 0);
    ringway_pool_free(pool);
}

TEST(a_shared_buffer_goes_to_two_peers_and_comes_back) {
    ringway_config *config = new_config();
    ringway_pool *pool;
    OK(ringway_pool_new(16 * LARGE, &pool));
    OK(ringway_config_pool(config, pool));
    pair pairs[] = {new_pair(config), new_pair(config)};
    ringway_buf *buf = alloc_pattern(pairs[0].a, 2);
    ringway_shared_buf *whole, *part;
    OK(ringway_buf_freeze(&buf, &whole));
    GIVES(ringway_shared_buf_slice(whole, 1, LARGE, &part), RINGWAY_INVALID_INPUT);
    GIVES(ringway_shared_buf_slice(whole, 1, SIZE_MAX, &part), RINGWAY_INVALID_INPUT);
    OK(ringway_shared_buf_slice(whole, 64, LARGE / 2, &part));
    CHECK(buf == NULL && ringway_shared_buf_bytes(part).len == LARGE / 2);
    GIVES(ringway_shared_buf_reclaim(&whole, LONG, &buf), RINGWAY_IN_USE);

    for (size_t i = 0; i < COUNT(pairs); i++) {
        ringway_bytes payload, header;
        OK(ringway_connection_send_shared(pairs[i].a, "head", 4, part, LONG));
        OK(ringway_connection_recv_ref(pairs[i].b, LONG, &payload, &header));
        CHECK(equals(header, "head") && payload.len == LARGE / 2);
        CHECK(is_pattern(payload.data, 2 + 64, payload.len));
    }
    ringway_shared_buf_free(part);
    if (is_shm()) {
        /* The peers have borrowed the buffer itself. */
        GIVES(ringway_shared_buf_reclaim(&whole, RINGWAY_NO_WAIT, &buf), RINGWAY_WOULD_BLOCK);
    }
    OK(ringway_connection_release(pairs[0].b));
    OK(ringway_connection_release(pairs[1].b));
    OK(ringway_shared_buf_reclaim(&whole, LONG, &buf));
    CHECK(whole == NULL && ringway_buf_len(buf) == LARGE);
    ringway_buf_free(buf);
    free_pair(pairs[0]);
    free_pair(pairs[1]);
    ringway_pool_free(pool);
    ringway_config_free(config);
}

TEST(releasing_a_message_consumes_no_other) {
    pair ends = new_pair(NULL);
    size_t len;
    send_text(ends.a, "first");
    send_text(ends.a, "second");
    expect_text(ends.b, "first");
    OK(ringway_connection_peek(ends.b, LONG, &len, NULL));
    OK(ringway_connection_release(ends.b));
    expect_text(ends.b, "second");
    free_pair(ends);
}

TEST(the_next_receive_gives_a_borrowed_buffer_back) {
    pair ends = new_pair(NULL);
    for (int call = 0; call < 3; call++) {
        ringway_buf *buf = alloc_pattern(ends.a, 0);
        ringway_shared_buf *shared;
        ringway_message *message = NULL;
        ringway_bytes payload;
        char buffer[8];
        size_t len;
        OK(ringway_buf_freeze(&buf, &shared));
        OK(ringway_connection_send_shared(ends.a, NULL, 0, shared, LONG));
        OK(ringway_connection_recv_ref(ends.b, LONG, &payload, NULL));
        send_text(ends.a, "small");
        OK(call == 0   ? ringway_connection_recv_ref(ends.b, LONG, &payload, NULL)
           : call == 1 ? ringway_connection_recv(ends.b, LONG, &message)
                       : ringway_connection_recv_into(ends.b, buffer, sizeof buffer, LONG, &len));
        OK(ringway_shared_buf_reclaim(&shared, is_shm() ? RINGWAY_NO_WAIT : LONG, &buf));
        ringway_message_free(message);
        ringway_buf_free(buf);
    }
    free_pair(ends);
}

TEST(releasing_gives_a_pool_buffer_back_whatever_came_between) {
    enum { NOTHING, ARMING, RECEIVING, STEPS };
    /* The first is short enough to be taken for a message in the ring. */
    static const size_t sizes[] = {64, LARGE};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        for (int between = NOTHING; between < STEPS; between++) {
            pair ends = new_pair(NULL);
            ringway_buf *buf = alloc_pattern(ends.a, 0);
            ringway_shared_buf *shared;
            ringway_pool *receivers_pool;
            ringway_bytes payload;
            OK(ringway_buf_set_len(buf, sizes[i]));
            OK(ringway_buf_freeze(&buf, &shared));
            OK(ringway_connection_send_shared(ends.a, NULL, 0, shared, LONG));
            OK(ringway_connection_recv_ref(ends.b, LONG, &payload, NULL));
            send_text(ends.a, "waiting");
            if (between == ARMING) {
                OK(ringway_connection_arm(ends.b, RINGWAY_INTEREST_READABLE, NULL));
            } else if (between == RECEIVING) {
                expect_text(ends.b, "waiting");
            }
            OK(ringway_connection_release(ends.b));
            OK(ringway_shared_buf_reclaim(&shared, is_shm() ? RINGWAY_NO_WAIT : LONG, &buf));
            OK(ringway_connection_pool(ends.b, &receivers_pool));
            CHECK(pool_stat(receivers_pool, RINGWAY_POOL_STAT_USED_BYTES) == 0);
            ringway_pool_free(receivers_pool);
            ringway_buf_free(buf);
            free_pair(ends);
        }
    }
}

static void expect_landed(ringway_connection *connection, const void *where, size_t seed) {
    ringway_message *message;
    ringway_buf *buf;
    OK(ringway_connection_recv(connection, LONG, &message));
    OK(ringway_message_into_buf(&message, &buf));
    CHECK(message == NULL && ringway_buf_data(buf) == where && is_pattern(where, seed, LARGE));
    ringway_buf_free(buf);
}

TEST(a_message_lands_in_the_chosen_buffer) {
    pair ends = new_pair(NULL);
    ringway_buf *landing = alloc_pattern(ends.b, 0), *sent = alloc_pattern(ends.a, 3);
    void *where = ringway_buf_data(landing);
    ringway_message *small;
    size_t len;
    GIVES(ringway_connection_land_in(ends.b, &landing), RINGWAY_INVALID_INPUT);
    OK(ringway_connection_send_buf(ends.a, &sent, LONG));
    OK(ringway_connection_peek(ends.b, LONG, &len, NULL));
    OK(ringway_connection_land_in(ends.b, &landing));
    expect_landed(ends.b, where, 3);

    landing = alloc_pattern(ends.b, 0);
    where = ringway_buf_data(landing);
    OK(ringway_connection_land_ahead(ends.b, &landing));
    OK(ringway_connection_take_landing(ends.b, &landing));
    OK(ringway_connection_land_ahead(ends.b, &landing));
    sent = alloc_pattern(ends.a, 4);
    OK(ringway_connection_send_buf(ends.a, &sent, LONG));
    expect_landed(ends.b, where, 4);
    OK(ringway_connection_take_landing(ends.b, &landing));
    CHECK(landing == NULL);

    send_text(ends.a, "small");
    OK(ringway_connection_recv(ends.b, LONG, &small));
    GIVES(ringway_message_into_buf(&small, &landing), RINGWAY_UNAVAILABLE);
    CHECK(equals(ringway_message_payload(small), "small"));
    ringway_message_free(small);
    free_pair(ends);
}

TEST(registered_memory_is_sent_and_released_once) {
    pair ends = new_pair(NULL);
    void *memory = malloc(LARGE);
    int releases = 0;
    ringway_pool *pool;
    ringway_buf *buf;
    ringway_bytes payload;
    fill_pattern(memory, 5, LARGE);
    OK(ringway_connection_pool(ends.a, &pool));
    GIVES(ringway_pool_register(pool, NULL, 1, count_release, &releases, &buf), RINGWAY_INVALID_INPUT);
    OK(ringway_pool_register(pool, memory, LARGE, count_release, &releases, &buf));
    CHECK(releases == 0 && ringway_buf_data(buf) == memory);
    OK(ringway_connection_send_buf(ends.a, &buf, LONG));
    OK(ringway_connection_recv_ref(ends.b, LONG, &payload, NULL));
    CHECK(payload.len == LARGE && is_pattern(payload.data, 5, LARGE));
    ringway_pool_free(pool);
    free_pair(ends);
    wait_released(&releases);
    free(memory);
}
