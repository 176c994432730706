/* Bad arguments, results and the last error. */
#include "tests.h"

#include <errno.h>
#include <pthread.h>

/* Leaves a last error that is not about a null. */
static void fail_otherwise(void) {
    ringway_region *region;
    FAILS(ringway_region_new(0, &region), RINGWAY_INVALID_INPUT, "at least one byte");
}

#define NULL_GIVES_RESULT(call) \
    fail_otherwise();           \
    FAILS(call, RINGWAY_INVALID_INPUT, "is NULL");
#define NULL_GIVES_ZERO(value) \
    fail_otherwise();          \
    CHECK(!(value) && strstr(ringway_last_error_text(), "is NULL"));
#define NULL_IS_FREED(call) \
    fail_otherwise();       \
    call;                   \
    CHECK(!strstr(ringway_last_error_text(), "is NULL"));

TEST(every_call_of_the_header_survives_nulls) {
/* scripts/checks/c makes this from the header. */
#include "null_calls.inc"
}

TEST(a_null_argument_is_named_and_nothing_is_lost) {
    pair ends = new_pair(NULL);
    ringway_bytes part = {NULL, 1};
    ringway_message *message = (ringway_message *)&part;
    size_t len;
    send_text(ends.a, "kept");
    FAILS(ringway_connection_send(ends.a, NULL, 1, LONG), RINGWAY_INVALID_INPUT, "`data` is NULL");
    FAILS(ringway_connection_send_vectored(ends.a, &part, 1, LONG), RINGWAY_INVALID_INPUT, "parts");
    FAILS(ringway_connection_send(ends.a, "", SIZE_MAX, LONG), RINGWAY_INVALID_INPUT, "length");
    FAILS(ringway_connection_recv(ends.b, LONG, NULL), RINGWAY_INVALID_INPUT, "`message`");
    FAILS(ringway_connection_recv_ref(ends.b, LONG, NULL, NULL), RINGWAY_INVALID_INPUT, "`payload`");
    FAILS(ringway_connection_recv_into(ends.b, NULL, 9, LONG, &len), RINGWAY_INVALID_INPUT, "`buffer`");
    FAILS(ringway_connection_recv(NULL, LONG, &message), RINGWAY_INVALID_INPUT, "`connection`");
    CHECK(message == NULL);
    FAILS(ringway_endpoint_new(&ends.b, NULL), RINGWAY_INVALID_INPUT, "`endpoint`");
    FAILS(ringway_connection_abort(&ends.b, NULL, 1), RINGWAY_INVALID_INPUT, "`reason`");
    expect_text(ends.b, "kept");

    OK(ringway_connection_send(ends.a, NULL, 0, LONG));
    expect_text(ends.b, "");
    free_pair(ends);
}

TEST(a_handle_that_is_used_up_is_null_and_refused) {
    pair ends = new_pair(NULL);
    OK(ringway_connection_close(&ends.a, LONG));
    CHECK(ends.a == NULL);
    FAILS(ringway_connection_close(&ends.a, LONG), RINGWAY_INVALID_INPUT, "is NULL");
    free_pair(ends);
}

TEST(values_out_of_range_are_refused) {
    ringway_config *config = new_config();
    pair ends = new_pair(NULL);
    uint64_t value;
    FAILS(ringway_config_wait(config, 0), RINGWAY_INVALID_INPUT, "0 is not a ringway_wait");
    FAILS(ringway_config_min_backend(config, 4), RINGWAY_INVALID_INPUT, "ringway_backend");
    FAILS(ringway_config_rdma_mode(config, UINT32_MAX), RINGWAY_INVALID_INPUT, "ringway_rdma_mode");
    FAILS(ringway_config_require_roce_version(config, 3), RINGWAY_INVALID_INPUT, "roce_version");
    FAILS(ringway_config_linger(config, RINGWAY_FOREVER), RINGWAY_INVALID_INPUT, "negative");
    FAILS(ringway_config_source(config, "here"), RINGWAY_INVALID_INPUT, "not an IP address");
    FAILS(ringway_config_device(config, "\xff"), RINGWAY_INVALID_INPUT, "not UTF-8");
    FAILS(ringway_connection_arm(ends.a, 16, NULL), RINGWAY_INVALID_INPUT, "ringway_interest");
    FAILS(ringway_connection_stat(ends.a, RINGWAY_POOL_STAT_GROWTHS, &value), RINGWAY_INVALID_INPUT,
          "ringway_connection_counter");
    FAILS(ringway_connection_send(ends.a, "x", 1, -2), RINGWAY_INVALID_INPUT, "negative");
    FAILS(ringway_connection_close(&ends.a, INT64_MIN), RINGWAY_INVALID_INPUT, "negative");
    CHECK(stat_of(ends.a, RINGWAY_STAT_MESSAGES_SENT) == 0);
    free_pair(ends);
    /* The refused settings have changed nothing. */
    free_pair(new_pair(config));
    ringway_config_free(config);
}

TEST(results_and_the_version_have_texts) {
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", RINGWAY_VERSION_MAJOR, RINGWAY_VERSION_MINOR,
             RINGWAY_VERSION_PATCH);
    CHECK(strcmp(ringway_version(), version) == 0);
    for (uint32_t result = 0; result < 200; result++) {
        bool is_known = result <= RINGWAY_INTERRUPTED || result == RINGWAY_FINISHED ||
                        result == RINGWAY_PANIC;
        CHECK(is_known == (strcmp(ringway_result_text(result), "unknown result") != 0));
    }
}

static void *fail_in_a_thread(void *unused) {
    CHECK(strcmp(ringway_last_error_text(), "no error is recorded") == 0);
    FAILS(ringway_config_new(NULL), RINGWAY_INVALID_INPUT, "`config`");
    return unused;
}

TEST(the_last_error_is_the_threads_own_and_outlasts_successes) {
    ringway_listener *first, *second;
    pthread_t thread;
    OK(ringway_listener_bind("tcp://127.0.0.1:0", NULL, &first));
    const char *taken = ringway_listener_local_addr(first);
    FAILS(ringway_listener_bind(taken, NULL, &second), RINGWAY_IN_USE, taken);
    const char *text = ringway_last_error_text();
    CHECK(pthread_create(&thread, NULL, fail_in_a_thread, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    ringway_config_free(new_config());
    CHECK(ringway_last_error_text() == text && strstr(text, taken));
    CHECK(ringway_last_error_errno() == EADDRINUSE);
    CHECK(ringway_last_error_rejection().len == 0 && ringway_last_error_abort_reason().len == 0);
    ringway_listener_free(first);
}

static void fail_in_a_destructor(void *unused) {
    (void)unused;
    FAILS(ringway_pool_trim(NULL), RINGWAY_INVALID_INPUT, "`pool`");
}

static void *end_with_a_destructor(void *key) {
    CHECK(pthread_setspecific(*(pthread_key_t *)key, key) == 0);
    return fail_in_a_thread(NULL);
}

/* LeakSanitizer checks that the error is freed all the same. */
TEST(a_threads_destructor_has_a_last_error) {
    pthread_key_t key;
    pthread_t thread;
    fail_otherwise();
    CHECK(pthread_key_create(&key, fail_in_a_destructor) == 0);
    CHECK(pthread_create(&thread, NULL, end_with_a_destructor, &key) == 0);
    CHECK(pthread_join(thread, NULL) == 0 && pthread_key_delete(key) == 0);
}
