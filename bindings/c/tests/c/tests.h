/* What the files of the test program share. */
#ifndef TESTS_H
#define TESTS_H

#define _GNU_SOURCE
#include <sys/types.h>

#include "check.h"

/* Only a hang takes this long. */
#define LONG (60 * RINGWAY_SECOND)
/* For a wait that is meant to run out. */
#define SHORT RINGWAY_MILLISECOND

/* Long enough to travel in a pool buffer. */
enum { LARGE = 1 << 20 };

/* Defines a test, which runs once for each address on the command line. */
#define TEST(name)                                                    \
    static void name(void);                                           \
    __attribute__((constructor)) static void add_##name(void) {       \
        add_test(#name, name);                                        \
    }                                                                 \
    static void name(void)

void add_test(const char *name, void (*run)(void));

/* The address to listen at, which leaves the name or the port open. */
extern const char *address;
bool is_shm(void);

typedef struct {
    ringway_connection *a, *b;
} pair;

/* `config` may be NULL. */
pair new_pair(const ringway_config *config);
void free_pair(pair ends);
ringway_config *new_config(void);

void send_text(ringway_connection *connection, const char *text);
void expect_text(ringway_connection *connection, const char *text);
/* Sends until there is no room, and returns how many messages of FILLER bytes that took. */
enum { FILLER = 1000 };
size_t fill(ringway_connection *connection);
uint64_t stat_of(const ringway_connection *connection, ringway_connection_counter stat);

bool is_readable(int fd, int milliseconds);
void wait_readable(int fd);

/* A ringway_release_fn that adds 1 to the int at `count`. */
void count_release(void *count);
/* Waits until count_release has been called, on any thread. */
void wait_released(int *count);

void check_exits_well(pid_t child);
/* The other process of processes.c. It connects, sends one long message, and ends as it is told. */
int run_sender(const char *ending, const char *to);

#endif
