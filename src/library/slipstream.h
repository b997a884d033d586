/* Loads and calls the programs that `slipstream.save` writes, without Python. */
#ifndef SLIPSTREAM_H
#define SLIPSTREAM_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): it is C too */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct slipstream_program slipstream_program;
typedef struct slipstream_results slipstream_results;

typedef enum {
  SLIPSTREAM_FLOAT32,
  SLIPSTREAM_FLOAT64,
  SLIPSTREAM_FLOAT16,
  SLIPSTREAM_BFLOAT16,
  SLIPSTREAM_INT64,
  SLIPSTREAM_INT32,
  SLIPSTREAM_INT16,
  SLIPSTREAM_INT8,
  SLIPSTREAM_UINT8,
  SLIPSTREAM_BOOL,
  SLIPSTREAM_COMPLEX64,
  SLIPSTREAM_COMPLEX128,
} slipstream_dtype;

/* As a rank, it stands for a Python number: one FLOAT64, INT64 or BOOL. */
enum { SLIPSTREAM_NUMBER = -1 };

/* A tensor with its elements in row-major order, or a number. */
typedef struct {
  void* data;
  slipstream_dtype dtype;
  int32_t rank;
  const int64_t* sizes;
} slipstream_value;

/* Null on failure. */
slipstream_program* slipstream_load(const char* path);
void slipstream_free_program(slipstream_program* program);

/* Takes the tensors and numbers among the arguments, in the order in which they were recorded. Any
 * number of threads may call one program. Null on failure. */
slipstream_results* slipstream_call(slipstream_program* program, const slipstream_value* arguments,
                                    size_t count);

/* The tensors and numbers of the result, in order. They last until the results are freed, and one
 * that the function took from an argument lies in that argument's memory. */
const slipstream_value* slipstream_values(const slipstream_results* results, size_t* count);
void slipstream_free_results(slipstream_results* results);

/* Why this thread's last failure failed. */
const char* slipstream_error(void);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#endif
