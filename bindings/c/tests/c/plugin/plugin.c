/* A shared object that leaves Ringway's background thread running. */
#include "../check.h"

void run_plugin(void) {
    ringway_connection *a, *b;
    OK(ringway_connection_pair("tcp://127.0.0.1:0", NULL, &a, &b));
    ringway_connection_free(a);
    ringway_connection_free(b);
}
