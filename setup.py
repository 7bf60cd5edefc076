"""Declares the CPU kernel extension. Everything else is in pyproject.toml."""

from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = "src/warmturn/engine/kernels/native"


class BuildInParallel(build_ext):
    """Each instruction set takes many seconds, and setuptools would compile one after another."""

    def build_extension(self, ext: Extension) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor() as threads:
                return [*threads.map(lambda source: compile_files([source], **options)[0], sources)]

        self.compiler.compile = compile_each
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": BuildInParallel},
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
