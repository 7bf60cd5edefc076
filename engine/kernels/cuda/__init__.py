"""The cuda backend: Triton kernels, cuBLAS for large products, and FlashInfer's attention.

A model's sizes are compile-time constants of the kernels, and a batch's sizes never are, so that no
step has to wait for the compiler. Every kernel sums in fp32, in a fixed order.
"""
