"""Declares the CPU kernel extension. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

NATIVE = "src/warmturn/engine/kernels/native"

setup(
    ext_modules=[
        Extension(
            "warmturn.engine.kernels._native",
            sources=sorted(glob(f"{NATIVE}/*.cpp")),
            depends=sorted(glob(f"{NATIVE}/*.h")),
            extra_compile_args=[
                *("-std=c++17", "-O3", "-g0", "-pthread"),
                # Kernels say where they fuse a multiply and an add. Left to the compiler, that
                # would vary with the tile size, and a row's result with its batch.
                "-ffp-contract=off",
                # GCC 12 warns about its own AVX-512 headers.
                "-Wno-uninitialized",
            ],
            extra_link_args=["-pthread"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            language="c++",
            # Without a compiler the package installs and runs on the reference backend.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
