"""Chooses the `QuantMethod` of each of a checkpoint's matrices."""

from ...common.errors import StartupError
from ..tensor_files import FLOATS, TensorFiles
from .compressed_int import CompressedInt
from .fp4 import Mxfp4, Nvfp4
from .fp8 import Fp8
from .gptq import Awq, Gptq
from .method import QuantMethod
from .scheme import Method, QuantConfig

METHODS: dict[Method, type[QuantMethod]] = {
    "fp8": Fp8,
    "awq": Awq,
    "gptq": Gptq,
    "gptq_v2": Gptq,
    "compressed-int": CompressedInt,
    "mxfp4": Mxfp4,
    "nvfp4": Nvfp4,
}


def codes_of(files: TensorFiles, name: str) -> str | None:
    """Returns the tensor that holds a matrix's codes, or None unless the matrix is quantized."""
    if name in files:
        return None if files[name].dtype in FLOATS else name
    names = name + "_packed", name + "_blocks", name.removesuffix(".weight") + ".qweight"
    return next((each for each in names if each in files), None)


def choose(
    files: TensorFiles, config: QuantConfig, name: str, shape: tuple[int, ...]
) -> QuantMethod:
    """Returns the method of a quantized matrix, in a checkpoint that declares some scheme.

    A config may name modules as some library had them in memory. So if the scheme that it gives
    does not fit the matrix's tensors, its other schemes are tried before that is reported. A
    symmetric one never stands in for an asymmetric one, which would hide lost zero points.
    """
    schemes, errors = config.schemes, []
    if len(schemes) > 1:
        named = config.scheme_of(name.removesuffix(".weight"))
        if named and not named.symmetric:
            schemes = [scheme for scheme in schemes if not scheme.symmetric]
        schemes = sorted(schemes, key=lambda scheme: scheme != named)
    for scheme in schemes:
        try:
            return METHODS[scheme.method](files, scheme, name, shape)
        except StartupError as error:
            errors.append(error)
    raise errors[0]
