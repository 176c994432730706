/* Forks. GCC 12's AddressSanitizer does not guard its allocator at a fork, so a child of a process
 * with threads can hang in malloc. This file is therefore built without it. */
#include "../tests.h"

#include <unistd.h>

TEST(a_child_is_refused_its_parents_handles_and_may_free_them) {
    pair ends = new_pair(NULL);
    ringway_interrupter *interrupter;
    ringway_message *message;
    OK(ringway_connection_interrupter(ends.b, &interrupter));
    OK(ringway_interrupter_make_signal_safe(interrupter));
    send_text(ends.a, "before");
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        GIVES(ringway_connection_send(ends.a, "x", 1, LONG), RINGWAY_FORKED);
        GIVES(ringway_connection_recv(ends.b, LONG, &message), RINGWAY_FORKED);
        OK(ringway_interrupter_interrupt(interrupter));
        ringway_interrupter_free(interrupter);
        free_pair(ends);
        ends = new_pair(NULL);
        send_text(ends.a, "its own");
        expect_text(ends.b, "its own");
        _exit(0);
    }
    check_exits_well(child);
    expect_text(ends.b, "before");
    GIVES(ringway_connection_recv(ends.b, SHORT, &message), RINGWAY_TIMED_OUT);
    send_text(ends.a, "after");
    expect_text(ends.b, "after");
    ringway_interrupter_free(interrupter);
    free_pair(ends);
}

TEST(a_child_is_refused_the_bytes_of_its_parents_guard) {
    ringway_region *region;
    ringway_guard *guard;
    OK(ringway_region_new(64, &region));
    OK(ringway_region_lock(region, 0, 64, &guard));
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        CHECK(ringway_guard_data(guard) == NULL);
        CHECK(strstr(ringway_last_error_text(), "fork") && !strstr(ringway_last_error_text(), "bug"));
        ringway_guard_free(guard);
        ringway_region_free(region);
        _exit(0);
    }
    check_exits_well(child);
    CHECK(ringway_guard_data(guard) == ringway_region_data(region));
    ringway_guard_free(guard);
    ringway_region_free(region);
}
