/* Runs the plugin argv[1] and closes it. The object argv[2], which has Ringway's code, must stay. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>

#include "../check.h"

static void *run(void *plugin) {
    void (*run_plugin)(void);
    void *symbol = dlsym(plugin, "run_plugin");
    CHECK(symbol);
    memcpy(&run_plugin, &symbol, sizeof symbol);
    run_plugin();
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t thread;
    CHECK(argc == 3);
    void *plugin = dlopen(argv[1], RTLD_NOW);
    CHECK(plugin);
    /* In a thread that ends, since a thread-local destructor that has yet to run keeps an object. */
    CHECK(pthread_create(&thread, NULL, run, plugin) == 0 && pthread_join(thread, NULL) == 0);
    CHECK(dlclose(plugin) == 0);
    CHECK(dlopen(argv[2], RTLD_NOW | RTLD_NOLOAD));
    return 0;
}
