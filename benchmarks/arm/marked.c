/* Linked with --wrap=model_run, it marks an export's run for blocks.c. Surplus arguments do no harm on AArch64. */
#include <unistd.h>
#define PARAMETERS void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h
int __real_model_run(PARAMETERS);

int __wrap_model_run(PARAMETERS) {
    lseek(-1, 0xD0, 0);
    int status = __real_model_run(a, b, c, d, e, f, g, h);
    lseek(-1, 0xD1, 0);
    return status;
}
