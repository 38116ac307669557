// The calls of cuDNN 9 that chainer_det makes. Each succeeds, and none computes.
#include <stddef.h>

typedef struct { int algo, status; float time; size_t memory; int determinism, math, reserved[3]; } Performance;
typedef void* P;

long n_launches;

#define SUCCEEDS(name) int cudnn##name() { return 0; }
#define CREATES(name) int cudnn##name(long* handle) { *handle = 1; return 0; }
#define DESCRIPTOR(kind) CREATES(Create##kind##Descriptor) SUCCEEDS(Destroy##kind##Descriptor)
#define PASS(name)                                                                               \
  int cudnnConvolution##name() { n_launches++; return 0; }                                       \
  int cudnnGetConvolution##name##Algorithm_v7(P h, P a, P b, P c, P d, int room, int* n, Performance* found) { \
    *n = 1; *found = (Performance){.algo = 1, .determinism = 1}; return 0;                       \
  }                                                                                              \
  int cudnnGetConvolution##name##WorkspaceSize(P h, P a, P b, P c, P d, int algo, size_t* size) { \
    *size = 0; return 0;                                                                         \
  }

CREATES(Create) SUCCEEDS(SetStream) SUCCEEDS(GetVersion) SUCCEEDS(GetErrorString)
DESCRIPTOR(Tensor) DESCRIPTOR(Filter) DESCRIPTOR(Convolution)
SUCCEEDS(SetTensor4dDescriptor) SUCCEEDS(SetFilter4dDescriptor)
SUCCEEDS(SetConvolution2dDescriptor) SUCCEEDS(SetConvolutionMathType)
PASS(Forward) PASS(BackwardData) PASS(BackwardFilter)
