"""The GPU back end, in which each lane is a thread.

`render` turns a lowered graph into CUDA source, with one kernel for each stage of its schedule, and
`driver` compiles that with NVRTC. `backend` binds the kernels to tensors, as the `steps` of a
`CudaKernel`. `encode` lays a routine of those out as launches and a frame of data, and `routine`
repeats them as a CUDA graph. Guards are flags in the frame, so the host need not wait for them.

The source uses no barrier, no shared memory and no atomic operation. So it cannot matter in which
order threads run, and the tests can build the same text as C++ and run its threads in turn.
"""
