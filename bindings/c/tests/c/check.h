/* Assertions for the programs that test libringway. Each failure ends the process. */
#ifndef CHECK_H
#define CHECK_H

#include <ringway.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check((condition), #condition, __FILE__, __LINE__)
#define OK(call) GIVES(call, RINGWAY_OK)
#define GIVES(call, result) check_result((call), (result), "", #call, __FILE__, __LINE__)
/* The last error's text must contain `text`. */
#define FAILS(call, result, text) check_result((call), (result), (text), #call, __FILE__, __LINE__)

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline void check(bool holds, const char *what, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: FAILED: %s\n", file, line, what);
        abort();
    }
}

static inline void check_result(ringway_result result, ringway_result expected, const char *text,
                                const char *what, const char *file, int line) {
    if (result != expected || (*text && !strstr(ringway_last_error_text(), text))) {
        fprintf(stderr, "%s:%d: FAILED: %s\n  expected: %s (%s)\n  got: %s (%s)\n", file, line,
                what, ringway_result_text(expected), text, ringway_result_text(result),
                ringway_last_error_text());
        abort();
    }
}

static inline bool equals(ringway_bytes bytes, const char *text) {
    return bytes.len == strlen(text) && memcmp(bytes.data, text, bytes.len) == 0;
}

/* Byte number i of a pattern is (seed + i) mod 251. */
static inline void fill_pattern(void *data, size_t seed, size_t len) {
    unsigned char *bytes = data;
    for (size_t i = 0; i < len; i++) {
        bytes[i] = (unsigned char)((seed + i) % 251);
    }
}

static inline bool is_pattern(const void *data, size_t seed, size_t len) {
    const unsigned char *bytes = data;
    for (size_t i = 0; i < len; i++) {
        if (bytes[i] != (seed + i) % 251) {
            return false;
        }
    }
    return true;
}

#endif
