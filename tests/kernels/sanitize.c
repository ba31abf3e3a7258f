// Stands in for scratch() of threads.c, whose block only grows and so would hide an overrun.
#include <stdlib.h>

void *__wrap_scratch(size_t bytes) {
    static _Thread_local void *memory;
    free(memory);
    return memory = malloc(bytes);
}
