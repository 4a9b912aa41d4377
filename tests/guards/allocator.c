/* An allocator whose blocks end, or start, at a page that cannot be touched. Preload it, and see `fence.py`.
 *
 * No address is used twice, so a freed block faults too. New memory is all ones, which is NaN or -1. The rest of a
 * block's pages, on its unguarded side, must still be so when it is freed.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SPACE ((size_t)1 << 38)
#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

int guard_the_start; /* of the blocks to come, and not their end */

static char *space;
static size_t page, used, *sizes; /* of each block, by the number of its first page */

typedef struct {
    uintptr_t start, stop;
} Code;
Code torch_code, ctypes_code; /* whose calls get guarded blocks */

#define CALLED_FROM(code) ((uintptr_t)__builtin_return_address(0) - code.start < code.stop - code.start)

static void require(int condition, const char *problem) {
    if (condition) return;
    fprintf(stderr, "guard pages: %s\n", problem);
    abort();
}

int is_guarded(const void *block) { return space && (uintptr_t)block - (uintptr_t)space < SPACE; }
static size_t in_pages(size_t size) { return (size + page - 1) / page * page; }
static size_t *size_of(const void *block) { return &sizes[((uintptr_t)block - (uintptr_t)space) / page]; }

/* A block that ends at a page is aligned for its elements, and to nothing more. */
static void *take(size_t size) {
    if (size > SPACE / 256) return NULL;
    size_t whole = in_pages(size), place = __atomic_fetch_add(&used, whole + 2 * page, __ATOMIC_RELAXED) + page;
    require(place + whole < SPACE, "out of addresses");
    require(!mprotect(space + place, whole, PROT_READ | PROT_WRITE), "too many blocks for vm.max_map_count");
    char *block = (char *)memset(space + place, 0xFF, whole) + (guard_the_start ? 0 : whole - size);
    *size_of(block) = size;
    return block;
}

static void release(char *block) {
    size_t size = *size_of(block), whole = in_pages(size);
    char *first = block - (uintptr_t)block % page, *rest = first == block ? block + size : first;
    int intact = whole == size || (*rest == (char)0xFF && !memcmp(rest, rest + 1, whole - size - 1));
    require(intact, "something wrote beside a block");
    require(!whole || mmap(first, whole, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0) == first, "cannot unmap a block");
}

static void *moved(void *block, void *to, size_t size) {
    if (!to || !block) return to;
    memcpy(to, block, size < *size_of(block) ? size : *size_of(block));
    release(block);
    return to;
}

/* torch, whose allocator calls these two */

extern void __libc_free(void *), *__libc_memalign(size_t, size_t);

int posix_memalign(void **block, size_t alignment, size_t size) {
    *block = CALLED_FROM(torch_code) ? take(size) : __libc_memalign(alignment, size);
    return *block ? 0 : ENOMEM;
}

void free(void *block) { is_guarded(block) ? release(block) : __libc_free(block); }

/* NumPy, as a PyDataMem_Handler */

static void *numpy_malloc(void *context, size_t size) { return take(size); }
static void *numpy_realloc(void *context, void *block, size_t size) { return moved(block, take(size), size); }
static void numpy_free(void *context, void *block, size_t size) { free(block); }

static void *numpy_calloc(void *context, size_t count, size_t size) {
    void *block = take(count * size);
    return block ? memset(block, 0, count * size) : NULL;
}

struct {
    char name[127];
    uint8_t version;
    void *context, *functions[4];
} numpy_handler = {"guard pages", 1, NULL, {numpy_malloc, numpy_calloc, numpy_realloc, numpy_free}};

/* ctypes, which holds the kernels' records, as a PyMemAllocatorEx around Python's own */

typedef struct {
    void *context;
    void *(*malloc)(void *, size_t), *(*calloc)(void *, size_t, size_t), *(*realloc)(void *, void *, size_t);
    void (*free)(void *, void *);
} Allocator;
Allocator python;

static void *python_malloc(void *context, size_t size) {
    return CALLED_FROM(ctypes_code) ? take(size) : python.malloc(python.context, size);
}

static void *python_calloc(void *context, size_t count, size_t size) {
    return CALLED_FROM(ctypes_code) ? numpy_calloc(NULL, count, size) : python.calloc(python.context, count, size);
}

static void *python_realloc(void *context, void *block, size_t size) {
    return is_guarded(block) ? moved(block, take(size), size) : python.realloc(python.context, block, size);
}

static void python_free(void *context, void *block) {
    is_guarded(block) ? release(block) : python.free(python.context, block);
}

Allocator python_hook = {NULL, python_malloc, python_calloc, python_realloc, python_free};

void reserve(void) {
    page = (size_t)sysconf(_SC_PAGESIZE);
    sizes = mmap(NULL, SPACE / page * sizeof *sizes, PROT_READ | PROT_WRITE, UNBACKED, -1, 0);
    space = mmap(NULL, SPACE, PROT_NONE, UNBACKED, -1, 0);
    require(sizes != MAP_FAILED && space != MAP_FAILED, "cannot reserve addresses");
}
