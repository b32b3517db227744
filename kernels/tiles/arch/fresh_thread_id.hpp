// For AMD kernels that loop over tiles; it must be the first header. The compiler would hoist every address that
// derives from the thread's id out of that loop, and spill them. With this, each thread_id() is a new value to it.
#pragma once
#ifdef __AMDGCN__
#define TP_FRESH_THREAD_ID 1
#endif
