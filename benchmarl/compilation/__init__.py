"""Tracing ordinary PyTorch code, and compiling the trace.

The folders are the stages of the pipeline, in this order:

1. `trace` records one call as a graph, and guards the Python values that the call read.
2. `ir` defines that graph.
3. `lanes` lowers a graph to fused loops for a SIMD interpreter, the vector machine.
4. `backends` turn a graph into a kernel for the CPU, for CUDA, or in generated Python.
5. `runtime` calls a kernel on fixed buffers and checks its guards.

`trace_and_verify` drives the stages and compares the result with eager execution. Its users are
`CompiledFunction`, for a function of a minibatch, `CompiledProcedure`, for code that writes into
tensors, and `CompiledLoop`, for a simulator's step. `api.Compiler` holds the decision between
compiled and eager for one part of a run. Set `BENCHMARL_DEBUG=graph,plan` to see what was compiled.
"""
