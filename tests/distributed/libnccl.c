/* A stand-in for libnccl.so.2, which passes each call on to Python with its name. */

#include <stddef.h>

typedef struct { char bytes[128]; } Id;

static int (*pass)(const char *name, size_t, size_t, size_t, size_t, size_t, size_t, size_t);

void set_handler(void *handler) { pass = handler; }

#define PASS(name, a, b, c, d, e, f, g) \
  pass(#name, (size_t)a, (size_t)b, (size_t)c, (size_t)d, (size_t)e, (size_t)f, (size_t)g)

#define REDUCING(name) \
  int nccl##name(void *from, void *to, size_t count, int type, int op, void *comm, void *stream) { \
    return PASS(name, comm, stream, from, to, count, type, op); \
  }

REDUCING(AllReduce)
REDUCING(ReduceScatter)
REDUCING(Broadcast) /* Its `op` is the root. */

int ncclAllGather(void *from, void *to, size_t count, int type, void *comm, void *stream) {
  return PASS(AllGather, comm, stream, from, to, count, type, 0);
}
int ncclSend(void *from, size_t count, int type, int peer, void *comm, void *stream) {
  return PASS(Send, comm, stream, from, 0, count, type, peer);
}
int ncclRecv(void *to, size_t count, int type, int peer, void *comm, void *stream) {
  return PASS(Recv, comm, stream, 0, to, count, type, peer);
}
int ncclGroupStart(void) { return PASS(GroupStart, 0, 0, 0, 0, 0, 0, 0); }
int ncclGroupEnd(void) { return PASS(GroupEnd, 0, 0, 0, 0, 0, 0, 0); }
int ncclGetUniqueId(Id *id) { return PASS(GetUniqueId, id, 0, 0, 0, 0, 0, 0); }
int ncclCommInitRank(void **comm, int ranks, Id id, int rank) {
  return PASS(CommInitRank, comm, ranks, &id, rank, 0, 0, 0);
}
int ncclCommDestroy(void *comm) { return PASS(CommDestroy, comm, 0, 0, 0, 0, 0, 0); }
int ncclCommAbort(void *comm) { return PASS(CommAbort, comm, 0, 0, 0, 0, 0, 0); }
int ncclGetVersion(int *version) { *version = 22800; return 0; }
const char *ncclGetErrorString(int status) { return "the stand-in refused a call"; }
const char *ncclGetLastError(void *comm) { return ""; }
