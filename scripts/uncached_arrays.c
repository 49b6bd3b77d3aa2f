/* A module for check_sanitizers.py. Once it is imported, arrays get their memory straight from malloc.
 *
 * NumPy keeps freed blocks of under 1 KiB for reuse, so AddressSanitizer would miss a use of a small array after
 * its end of life. NumPy's choice of allocator belongs to a thread, so other threads keep the usual one.
 */
#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

static void *plain_malloc(void *context, size_t size) { return malloc(size); }
static void *plain_calloc(void *context, size_t count, size_t size) { return calloc(count, size); }
static void *plain_realloc(void *context, void *block, size_t size) { return realloc(block, size); }
static void plain_free(void *context, void *block, size_t size) { free(block); }

static PyDataMem_Handler handler = {"uncached", 1, {NULL, plain_malloc, plain_calloc, plain_realloc, plain_free}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "uncached_arrays"};

PyMODINIT_FUNC PyInit_uncached_arrays(void) {
    import_array();
    PyObject *capsule = PyCapsule_New(&handler, "mem_handler", NULL);
    return capsule && PyDataMem_SetHandler(capsule) ? PyModule_Create(&definition) : NULL;
}
