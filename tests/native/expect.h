// The one assertion of the native test programs.
#pragma once

#include <stdio.h>
#include <stdlib.h>

#define EXPECT(...)                                                              \
  do {                                                                           \
    if (!(__VA_ARGS__)) {                                                        \
      fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      exit(1);                                                                   \
    }                                                                            \
  } while (0)
